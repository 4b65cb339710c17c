"""A Gaussian mixture over whole vectors."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_count, check_finite, check_vector
from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Estimate, Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import TensorLike, abs2, matmul, seeded, to_double
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.priors.base import normalized


@register
class VectorMixture(Denoiser):
    """The posterior mean under p(x) = Σ wₖ N(x; μₖ, Cₖ). With one component, the Wiener filter.

    Each Cₖ is given by R orthonormal eigenvectors, the rows of ``bases`` (K, R, N), their
    ``variances`` (K, R), and one variance for all other directions, ``floors`` (K,).

    >>> covariance = [[1.0, 1.0], [1.0, 1.0]]
    >>> mixture = VectorMixture.from_covariances([1.0], [[0.0, 0.0]], [covariance])
    >>> mixture(Message(torch.tensor([4.0, 0.0]), torch.tensor([2.0]))).value
    tensor([1.0000, 1.0000])
    """

    tied = is_posterior_mean = True

    def __init__(
        self,
        weights: TensorLike,
        means: TensorLike,
        bases: TensorLike,
        variances: TensorLike,
        floors: TensorLike,
    ) -> None:
        super().__init__()
        means, bases = check_finite("means", means), check_finite("bases", bases)
        variances, floors = check_finite("variances", variances), check_vector("floors", floors, 0)
        if bases.ndim != 3 or (means.shape, variances.shape, floors.shape) != (
            bases.shape[::2],
            bases.shape[:2],
            bases.shape[:1],
        ):
            raise InputError(
                "means, bases, variances and floors must be (K, N), (K, R, N), (K, R) and (K,)."
            )
        check_vector("variances", variances.flatten(), low=0)
        self.count, self.rank, self.length = bases.shape
        self.is_complex = means.is_complex() or bases.is_complex()
        shares = normalized("weights", weights, self.count)
        self.weights, self.means, self.bases, self.variances, self.floors = (
            FixedArray(field) for field in (shares, means, bases, variances, floors)
        )

    @classmethod
    def from_covariances(
        cls,
        weights: TensorLike,
        means: TensorLike,
        covariances: TensorLike,
        rank: int | None = None,
    ) -> Self:
        """The mixture with these (K, N, N) covariances, each cut to ``rank`` eigenvectors."""
        matrices = to_double(check_finite("covariances", covariances))
        if matrices.ndim != 3 or matrices.shape[1] != matrices.shape[2]:
            raise InputError(f"covariances must be (K, N, N), not {tuple(matrices.shape)}.")
        values, vectors = torch.linalg.eigh(matrices)
        tolerance = 1e-5 * values.abs().max()
        if values.min() < -tolerance or (matrices - matrices.mH).abs().max() > tolerance:
            raise InputError("covariances must be symmetric and positive semidefinite.")
        values = values.clamp_min(0)
        cut = 0 if rank is None else max(0, values.shape[1] - check_count("rank", rank))
        floors = values[:, :cut].sum(1) / max(cut, 1)
        return cls(weights, means, vectors.mT[:, cut:], values[:, cut:], floors)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if shape != (self.length,):
            raise InputError(f"This mixture is for signals of {self.length} entries, not {shape}.")

    def moments(self) -> tuple[Tensor, Tensor]:
        weights, means = self.weights.value, self.means.value
        mean = matmul(weights, means)
        within = self.variances.value.sum(1) + (self.length - self.rank) * self.floors.value
        return mean, weights @ (within + abs2(means - mean).sum(1)) / self.length

    @torch.no_grad()
    def sample(self, count: int, generator: torch.Generator | int | None = None) -> Tensor:
        """Draw signals, shaped (count, N), from a CPU generator or a seed."""
        generator, weights = seeded(generator, "signal"), self.weights.value
        dtype = torch.complex64 if self.is_complex else torch.float32
        chosen = torch.multinomial(
            weights.cpu(), check_count("count", count), True, generator=generator
        )
        x = torch.randn(count, self.length, generator=generator, dtype=dtype).to(weights.device)
        for k in chosen.unique().tolist():
            bases, white, floor = (
                self.bases.like(x)[k],
                x[chosen == k],
                self.floors.like(x)[k].sqrt(),
            )
            along = matmul(white, bases.mH) * (self.variances.like(x)[k].sqrt() - floor)
            x[chosen == k] = self.means.like(x)[k] + floor * white + matmul(along, bases)
        return x

    def eigenvalues(self) -> Tensor:
        """All N eigenvalues of the first covariance: those of its bases, then its floor."""
        rest = self.floors.value[:1].expand(self.length - self.rank)
        return torch.cat([self.variances.value[0], rest])

    def energies(self, x: Tensor) -> Tensor:
        """The energy of x (*batch, N) at each of those eigenvalues, evenly over the floor's."""
        inside, others = abs2(matmul(x, self.bases.like(x)[0].mH)), self.length - self.rank
        rest = (abs2(x).sum(-1, True) - inside.sum(-1, True)).relu() / max(others, 1)
        return torch.cat([inside, rest.expand(*rest.shape[:-1], others)], -1)

    def filtered(self, x: Tensor, gain: Callable[[Tensor], Tensor]) -> Tensor:
        """gain(C) x for the first covariance C. x is (*batch, N), and ``gain`` maps eigenvalues."""
        bases, gains = self.bases.like(x)[0], gain(self.variances.like(x)[0])
        floor = gain(self.floors.like(x)[0]) if self.rank < self.length else 0.0
        return floor * x + matmul(matmul(x, bases.mH) * (gains - floor), bases)

    def diagonals(self) -> Tensor:
        """The diagonal of each Cₖ, shaped (K, N)."""
        floors = self.floors.value.unsqueeze(-1)
        return floors + (
            (self.variances.value - floors).unsqueeze(-1) * abs2(self.bases.value)
        ).sum(1)

    def covariances_times(self, matrix: Tensor) -> Tensor:
        """Cₖ times an (N, M) matrix, shaped (K, N, M), without forming Cₖ."""
        bases, floors = self.bases.like(matrix), self.floors.like(matrix)[:, None, None]
        excess = self.variances.like(matrix).unsqueeze(-1) - floors
        return matmul(bases.mT, excess * matmul(bases.conj(), matrix)) + floors * matrix

    def forward(self, message: Message) -> Estimate:
        r, batch = message.value, message.value.shape[:-1]
        if r.shape[-1] != self.length or message.variance.shape[-1] != 1:
            raise InputError(
                f"This mixture denoises vectors of {self.length} entries with one variance each, "
                f"not signals of shape {tuple(r.shape)}."
            )
        r, t = r.reshape(-1, self.length), message.variance.expand(*batch, 1).reshape(-1, 1)
        bases, variances = self.bases.like(r), self.variances.like(r).unsqueeze(1)
        # From here on the axes are (component, signal, entry). For each component, `noise` is the
        # posterior mean of r − x, `energy` is dᴴ S⁻¹ d + log det S with d = r − μ and S = C + t I,
        # and `trace` is the trace of the Wiener filter C S⁻¹.
        centred = r - self.means.like(r).unsqueeze(1)
        coefficients, spread = matmul(centred, bases.mH), variances + t
        noise = matmul(coefficients * (t / spread), bases)
        energy = (abs2(coefficients) / spread + spread.log()).sum(-1, keepdim=True)
        trace = (variances / spread).sum(-1, keepdim=True)
        if unlisted := self.length - self.rank:  # the directions whose variance is the floor
            floors = self.floors.like(r)[:, None, None]
            rest, spread = centred - matmul(coefficients, bases), floors + t
            noise = noise + rest * (t / spread)
            energy = energy + abs2(rest).sum(-1, keepdim=True) / spread + unlisted * spread.log()
            trace = trace + unlisted * floors / spread
        if self.count == 1:
            removed, trace = noise[0], trace[0]
        else:
            shares = posterior_shares(self.weights.like(r), energy, noise.is_complex())
            removed = (shares * noise).sum(0)
            trace = (shares * (trace + abs2(noise - removed).sum(-1, keepdim=True) / t)).sum(0)
        value = (r - removed).reshape(*batch, self.length)
        return Estimate(value, trace.reshape(*batch, 1) / self.length)


def posterior_shares(weights: Tensor, energy: Tensor, is_complex: bool) -> Tensor:
    """P(component | data) for Gaussian components, shaped (K, count, 1).

    ``energy`` has that shape too. It is dᴴ S⁻¹ d + log det S, where d is the data minus a
    component's mean and S is the covariance of d.
    """
    log_weights = weights.log().view(-1, *(1,) * (energy.ndim - 1))
    return torch.softmax(log_weights - (1.0 if is_complex else 0.5) * energy, 0)
