"""Recover x from A and y alone."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_matrix, check_matrix_size, check_names, check_number
from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import (
    TensorLike,
    abs2,
    matmul,
    to_complex,
    to_double,
    to_precision,
)
from unrolled_vamp.deploy.compilation import compiled_if_repaid
from unrolled_vamp.evaluation.result import Recovery, describe_undetermined
from unrolled_vamp.evaluation.verdict import NOISY_SHARE, RELIABLE_NMSE, Verdict, judge
from unrolled_vamp.layers.output import size_doubt
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.networks.health import Health
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.convert import as_matrix
from unrolled_vamp.priors.mixtures import Gaussian
from unrolled_vamp.tasks.signals.recovery import recover
from unrolled_vamp.tasks.sparse.attempts import PRIORS, plan, solve
from unrolled_vamp.tasks.sparse.bases import basis_matrix
from unrolled_vamp.tasks.sparse.design import Design
from unrolled_vamp.tasks.sparse.inclusions import FIELDS, Evidence, Inclusions

_USUAL_ITERATIONS = 18
_NOISE_SLACK = 2.0
_SKIPPED = 30.0  # Where entries are skipped, only a fit to 30 dB shows that x is truly sparse.


def reconstruct(
    A: Any,
    y: TensorLike,
    *,
    prior: str | Denoiser = "auto",
    basis: str | TensorLike | None = None,
    noise_variance: float | None = None,
    likelihood: Likelihood | None = None,
) -> Recovery:
    """Recover x from y = A x + w, with nothing else known, and say how good the answer is.

    Self-tuning VAMP fits the noise and the prior to each signal, stops when that signal has
    converged, and tries more carefully where the result is unreliable.

    Args:
        A: the (M, N) matrix, real or complex, dense or sparse, or an operator small enough to form.
        y: the measurements, shaped (*batch, M). Results have their precision and their device.
        prior: "sparse" fits a Bernoulli-Gaussian, "mixture" zeros plus three Gaussians, and "auto"
            the second where the first fails. With what :func:`learn_prior` gives, only the noise
            is fitted.
        basis: where x is sparse: "dct", a wavelet such as "db4", or a matrix Ψ with x = Ψ c.
        noise_variance: σ² if it is known. Tuning never goes below it.
        likelihood: how y comes from A x, if not by Gaussian noise. Its parameters, the noise
            among them, are only first guesses.

    >>> from unrolled_vamp import BernoulliGaussian
    >>> A = torch.randn(100, 200, generator=torch.Generator().manual_seed(0))
    >>> x = BernoulliGaussian(density=0.1).sample(200, generator=1)
    >>> result = reconstruct(A, A @ x)
    >>> torch.allclose(result.estimate, x, atol=1e-4), bool(result.reliable)
    (True, True)
    """
    if isinstance(prior, Denoiser):
        if basis is not None:
            raise InputError("basis does not go with a learned prior, which knows its signals.")
        return recover(A, y, prior, noise_variance, likelihood)
    device = y.device if isinstance(y, Tensor) else None
    reconstructor = Reconstructor(A, prior=prior, basis=basis, likelihood=likelihood, device=device)
    result = reconstructor(y, noise_variance)
    if result.undetermined.any():
        warnings.warn(describe_undetermined(result.undetermined), stacklevel=2)
    return result


class Reconstructor:
    """:func:`reconstruct` for many calls with one matrix, which is factorized here, once."""

    @torch.no_grad()
    def __init__(
        self,
        A: Any,
        *,
        prior: str = "auto",
        basis: str | TensorLike | None = None,
        likelihood: Likelihood | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        check_names("prior", [prior], PRIORS)
        matrix, self.shapes = _as_matrix(A)
        self.likelihood = likelihood
        matrix = self._equations(matrix.to(device).T).T
        rounding = torch.finfo(matrix.dtype).eps
        self.basis = None
        # Entries that are never measured can hold a pulse that the basis does not foresee.
        self._skips_entries = basis is not None and not matrix.any(0).all()
        if basis is not None:
            self.basis = basis_matrix(basis, self.shapes.input_shape).to(matrix.device)
            matrix = _in_basis(to_double(matrix), self.basis, rounding)
        self.design = Design(matrix, rounding)
        self._network = VAMP(
            self.design.operator,
            Gaussian(),
            depth=1,
            likelihood=likelihood,
            self_tuning=True,
            balance=False,
        )
        self._steps = plan(self.design, prior, self._network.likelihood)
        self._compiled = False
        self.chunk_size = chunk_size(max(matrix.shape), matrix.device)

    def _equations(self, y: Tensor) -> Tensor:
        """The measurements among (count, entries of y). Of real x, each part is one of its own."""
        if (mask := self.shapes.measured(y)) is not None:
            y = y[:, mask.flatten().to(y.device) > 0]
        if self.shapes.equations == self.shapes.rows:
            return y
        if self.likelihood is not None and not self.likelihood.keeps_parts:
            raise InputError("With this likelihood, pass real x's complex matrix as a plain array.")
        return torch.cat([to_complex(y).real, to_complex(y).imag], 1)

    def expect(self, count: int) -> None:
        """Compile the first attempt's layer, if ``count`` more signals will repay the wait."""
        if not self._compiled:
            attempt, layer = next(iter(self._steps.items()))
            work = count * self.design.operator.columns * _USUAL_ITERATIONS
            self._steps[attempt] = compiled_if_repaid(layer, work)
            self._compiled = self._steps[attempt] is not layer

    @torch.no_grad()
    def __call__(self, y: TensorLike, noise_variance: float | None = None) -> Recovery:
        """Recover each signal of y, a chunk at a time."""
        given = self._network.noise_variance if noise_variance is None else noise_variance
        parts = self.shapes.equations // self.shapes.rows  # Each bears its share of the noise.
        floor = check_number("noise_variance", given, low=0) / parts
        y = self.shapes.check_measurements(y)
        batch = y.shape[: -len(self.shapes.output_shape)]
        rows = y.reshape(batch.numel(), math.prod(self.shapes.output_shape))
        self.expect(len(rows))
        fields: dict[str, Tensor] = {}
        for start in range(0, max(len(rows), 1), self.chunk_size):
            chunk = rows[start : start + self.chunk_size].to(self.design.operator.device)
            for name, values in self._recover(self._equations(chunk), floor).items():
                if name not in fields:
                    fields[name] = y.new_empty((len(rows), *values.shape[1:]), dtype=values.dtype)
                fields[name][start : start + len(values)] = values
        fields["noise_variance"] *= parts
        evidence = Evidence(*map(fields.pop, Evidence._fields))
        inclusions = Inclusions(self.design, self.basis, evidence, batch, self.shapes.input_shape)
        shaped = {name: f.reshape((*batch, *f.shape[1:])) for name, f in fields.items()}
        later: dict[str, Any] = dict.fromkeys(FIELDS, inclusions)
        return Recovery(**shaped, **later, undetermined=self.design.undetermined.to(y.device))

    def _recover(self, y: Tensor, floor: float) -> dict[str, Tensor]:
        design, likelihood, eps = self.design, self._network.likelihood, torch.finfo(y.dtype).eps
        finite = y.isfinite().all(1, keepdim=True)
        if likelihood is None:
            y = to_precision(y, y)
            peak = y.abs().amax(1, keepdim=True)
        else:  # It has units of its own.
            peak = torch.ones_like(to_precision(y, y).real[:, :1])
        solvable = finite & (peak > 0)
        # The others get a stand-in, and a scale that gives 0 or NaN.
        scale = peak.double().where(finite, torch.nan)
        noise = (floor / scale / scale).where(solvable, 0)
        if likelihood is None:
            y = torch.where(solvable, y / peak, 1.0)
            noise = noise.clamp(eps**2 / 12 * abs2(y).mean(1, keepdim=True), scale.new_ones(()))
        problem = self._network.make_problem(y, noise_variance=noise)
        best = solve(design, self._steps, problem, solvable.squeeze(1), likelihood)
        estimate, variance = design.expand(best.estimate, best.variance)
        if self.basis is not None:
            estimate, variance = matmul(estimate, self.basis.T), variance @ abs2(self.basis).T

        # Near separation, most of the error is in the size of x, which VAMP's variances miss.
        energy = abs2(estimate).sum(1)
        doubt, worst = size_doubt(likelihood, problem, best.estimate, best.variance)
        is_unscaled = (worst > RELIABLE_NMSE) & (variance.sum(1) <= RELIABLE_NMSE * energy)
        doubt = doubt.nan_to_num(1.0).clamp_max(1) * ~is_unscaled
        if likelihood is not None:
            variance = variance + doubt.unsqueeze(1) * abs2(estimate)
        error = variance.sum(1)
        finite, solvable = finite.squeeze(1), solvable.squeeze(1)
        error, is_zero = error * solvable, design.is_zero.any()
        noise_share = (best.noise_variance / problem.output_power).squeeze(1)
        # What was taken for noise, beyond the noise that is known, may be a dense part of x.
        unseen = (
            noise_share - _NOISE_SLACK * (problem.noise_variance / problem.output_power)[:, 0]
        ).relu()
        unseen = unseen * energy * solvable * (_SKIPPED if self._skips_entries else 1.0)
        unseen = unseen * (likelihood is None and design.operator.rank < design.operator.columns)
        predicted, verdict = judge(
            error,
            energy,
            finite,
            Health(*(flags & solvable for flags in best.health)),
            causes=[
                (
                    design.undetermined.any() & (best.is_good | (error > 2 * best.error)),
                    Verdict.UNDETERMINED,
                ),
                (best.ambiguous, Verdict.AMBIGUOUS),
                (best.weak, Verdict.WEAK_COLUMNS),
                ((noise_share > NOISY_SHARE) | (3 * doubt * energy > error), Verdict.NOISY),
                (True, Verdict.TOO_DENSE),
            ],
            blind_spots=[
                (is_zero, Verdict.UNDETERMINED),
                (is_unscaled, Verdict.UNSCALED),
                (error + unseen > RELIABLE_NMSE * energy, Verdict.UNKNOWN),
            ],
        )
        numbers = {
            "estimate": (estimate * scale).unflatten(1, self.shapes.input_shape),
            "variance": (variance * scale * scale).unflatten(1, self.shapes.input_shape),
            "predicted_nmse": predicted,
            "noise_variance": (best.noise_variance * scale * scale).squeeze(1),
        }
        counts = {"verdict": verdict, "iterations": best.iterations * solvable}
        evidence = Evidence.of(design, best, noise * (likelihood is None), scale)._asdict()
        return {name: to_precision(n, y) for name, n in numbers.items()} | counts | evidence


def chunk_size(length: int, device: torch.device) -> int:
    """How many signals of this length to take at once: enough to be fast, and no more."""
    return max(1, min(2**14, (2**19 if device.type == "cpu" else 2**24) // length))


def _as_matrix(A: Any) -> tuple[Tensor, Operator]:
    """A's entries, and an operator that knows the shapes of x and y."""
    if isinstance(A, Operator) and A.batch_shape:
        raise InputError("reconstruct takes one matrix for all signals. Call it once per matrix.")
    matrix = as_matrix(A)
    return matrix, A if isinstance(A, Operator) else Operator((matrix.shape[1],), (len(matrix),))


def _in_basis(matrix: Tensor, basis: Tensor, rounding: float) -> Tensor:
    check_matrix_size(len(matrix), basis.shape[1])
    dust = 4 * rounding * (abs2(matrix).sum(0) @ abs2(basis)).sqrt() + 1e-14 * matrix.norm()
    return check_matrix(_without_dust(matmul(matrix, basis), dust))


def _without_dust(matrix: Tensor, least_norm: Tensor) -> Tensor:
    return matrix * (torch.linalg.vector_norm(matrix, dim=0) > least_norm)
