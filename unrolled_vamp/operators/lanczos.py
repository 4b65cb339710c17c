"""The singular values of an operator that offers only its products, by Lanczos quadrature."""

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import abs2, full_precision, seeded
from unrolled_vamp.operators.random.ensembles import Spectrum

if TYPE_CHECKING:
    from unrolled_vamp.operators.base import Operator

# A trace is a mean over probed entries, and 8192 of them make it good to a few percent. So a small
# signal gets several probes, up to 16.
_PROBED_ENTRIES, _MOST_PROBES = 8192, 16
# The recurrence resolves ridges σ²/t down to this share of the mean s², an SNR of 80 dB. By
# default it finds α and 1 − α to this relative accuracy, which is well below the probes' own.
_LEAST_RIDGE, _ACCURACY = 1e-8, 1e-3
_NEARLY_ALL = 0.9  # The probes' sampling error is well below what this leaves.


class Quadrature(NamedTuple):
    """Nodes sⱼ and weights ωⱼ with Σ ωⱼ f(sⱼ) ≈ the mean of f over all N singular values.

    Both are shaped (*batch_shape, nodes). The weights sum to 1, and some nodes are exactly 0.
    """

    singular_values: Tensor
    weights: Tensor
    least_ridge: Tensor
    """The ridge below which the steps were too few to solve, or 0. It is (*batch_shape, 1)."""

    def shares(self, ridge: Tensor) -> tuple[Tensor, Tensor]:
        """The LMMSE stage's α = ⟨ρ/(s² + ρ)⟩ and 1 − α, for ridges ρ shaped (*batch, 1)."""
        squares, weights = self.singular_values.to(ridge).square(), self.weights.to(ridge)
        terms = weights / (squares + ridge)
        return ridge * terms.sum(-1, keepdim=True), (terms * squares).sum(-1, keepdim=True)

    def spectrum(self, operator: "Operator") -> Spectrum:
        """The operator's :class:`Spectrum`, pooled over its batch if it has one."""
        values, weights = self.singular_values.flatten(), self.weights.flatten()
        values, weights = values[values > 0], weights[values > 0] / weights.sum()
        like = values.to(operator.device)
        ratio = float(torch.as_tensor(1 / operator.columns_per_equation(like)).mean())
        # The probes find the share of non-zero values only to within their sampling error. If that
        # explains its distance from full rank, the rank is taken to be full.
        seen, full = float(weights.sum()), min(ratio, operator.rank / operator.columns)
        entries = operator.columns * _probe_count(operator.columns)
        if seen > full - 3 * math.sqrt(2 * full * (1 - full) / entries):
            weights, seen = weights * (full / seen), full
        # Each part of a complex y has half the noise, as if the real matrix were √2 times as large.
        values = values * math.sqrt(operator.equations / operator.rows)
        return Spectrum.padded(values, weights, ratio, seen)


def _probe_count(entries: int) -> int:
    return min(_MOST_PROBES, math.ceil(_PROBED_ENTRIES / entries))


def sign_probes(shape: tuple[int, ...], entries: int) -> Tensor:
    """Fixed ±1 signals (count, *shape), enough for a trace over a group of so many ``entries``."""
    bits = torch.randint(2, (_probe_count(entries), *shape), generator=seeded(0, "probes"))
    return (2 * bits - 1).to(torch.int8)


@torch.inference_mode(False)  # The result may be kept for a later call that trains.
@torch.no_grad()
def lanczos(
    operator: "Operator",
    steps: int = 200,
    accuracy: float | None = None,
    dtype: torch.dtype = torch.float32,
) -> Quadrature:
    """The spectrum that the :func:`sign_probes` see of A, all in one batch.

    Golub and Kahan's recurrence applies A and Aᴴ in turn. The lengths of its vectors form a
    bidiagonal matrix, whose singular values are the nodes of a Gauss-Radau rule with a node at 0.
    Rounding makes the vectors lose their orthogonality, but that only splits a node's weight among
    copies of it. So two vectors are all that is kept.

    The lengths are also the terms of a continued fraction for α, whose convergents lie above and
    below it in turn. The recurrence ends once they agree to ``accuracy``
    at the least ridge, or after ``steps`` products with each of A and Aᴴ. By then it has resolved
    whatever that many steps of conjugate gradients can.
    """

    def of_measurements(y: Tensor) -> tuple[Tensor, Tensor]:
        length = operator.sum_measurements(abs2(y)).sqrt()
        return y / operator.per_measurement(length.where(length > 0, 1)), length

    def of_signal(x: Tensor) -> tuple[Tensor, Tensor]:
        length = (operator.signal_mean(abs2(x)) * operator.columns).sqrt()
        return x / operator.per_signal(length.where(length > 0, 1)), length

    shape, batch = operator.input_shape, operator.batch_shape
    probes = sign_probes(shape, operator.columns).to(operator.device, dtype)
    probes = probes.reshape(-1, *(1,) * len(batch), *shape).expand(-1, *batch, *shape)
    accuracy = max(accuracy or _ACCURACY, 8 * torch.finfo(dtype).eps)
    with full_precision(probes):
        right, _ = of_signal(probes)
        left, length = of_measurements(operator.product(right))
        ridge = _LEAST_RIDGE * length.double().square().mean(0).clamp_min(1e-100)
        lengths, (ratio, change, divergence) = [length], ridge.new_ones(3, *length.shape)
        for count in range(1, 2 * steps + 1):
            ratio = 1 / (1 + length.double().square() / ridge * ratio)  # Steed's algorithm.
            change = change * (ratio - 1)
            divergence = divergence + change
            is_loose = change.abs().mean(0) > accuracy * (divergence * (1 - divergence)).mean(0)
            if count == 2 * steps or (count > 1 and not is_loose.any()):
                break
            if count % 2:
                right, length = of_signal(
                    operator.adjoint_product(left) - operator.per_signal(length) * right
                )
            else:
                left, length = of_measurements(
                    operator.product(right) - operator.per_measurement(length) * left
                )
            lengths.append(length)
    values, weights = _gauss_radau(torch.cat(lengths[: count // 2 * 2], -1).double().cpu())
    # Steps that ran out have missed little if they found nearly as many values as there can be.
    misses_many = weights[..., 0].mean(0) > 1 - _NEARLY_ALL * operator.rank / operator.columns
    least = values[..., 1].mean(0).square() * (is_loose.cpu().squeeze(-1) & misses_many)
    pooled = (each.movedim(0, -2).flatten(-2) for each in (values, weights / len(probes)))
    return Quadrature(*(each.to(operator.device) for each in (*pooled, least.unsqueeze(-1))))


def _gauss_radau(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The k + 1 nodes, in rising order from 0, and the weights that 2 k lengths give."""
    diagonal = torch.nn.functional.pad(lengths[..., ::2], (0, 1))
    bidiagonal = diagonal.diag_embed() + lengths[..., 1::2].diag_embed(1)
    squares, vectors = torch.linalg.eigh(bidiagonal.mT @ bidiagonal)
    squares[..., 0] = 0  # The last row is zero, so this value is only rounding error.
    return squares.relu().sqrt(), vectors[..., 0, :].square()
