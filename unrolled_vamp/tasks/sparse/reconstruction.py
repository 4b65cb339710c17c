"""Recover x from A and y alone."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_names, check_number
from unrolled_vamp.core.chunks import chunk_size
from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import (
    TensorLike,
    abs2,
    full_precision,
    matmul,
    to_double,
    to_precision,
)
from unrolled_vamp.deploy.compilation import compiled_if_repaid
from unrolled_vamp.evaluation.calibration import Calibration
from unrolled_vamp.evaluation.residual import residual_cases
from unrolled_vamp.evaluation.result import Recovery, describe_undetermined
from unrolled_vamp.evaluation.verdict import NOISY_SHARE, RELIABLE_NMSE, Verdict, judge
from unrolled_vamp.layers.output import size_doubt
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.networks.health import Health
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.operators.base import Operator, Problem
from unrolled_vamp.operators.convert import as_matrix
from unrolled_vamp.operators.random.ensembles import Ensemble
from unrolled_vamp.priors.mixtures import Gaussian
from unrolled_vamp.tasks.sparse.attempts import PRIORS, plan, solve
from unrolled_vamp.tasks.sparse.audit import Outcome
from unrolled_vamp.tasks.sparse.bases import basis_matrix, in_basis
from unrolled_vamp.tasks.sparse.bootstrap import simulate_errors
from unrolled_vamp.tasks.sparse.design import Design, as_equations
from unrolled_vamp.tasks.sparse.given_prior import find_undetermined, network_fields, tuned_network
from unrolled_vamp.tasks.sparse.inclusions import (
    FIELDS,
    EntryStatistics,
    entry_fields,
    needs_sampling,
)

# The iterations that a well-posed signal takes, as measured on the standard problem.
_USUAL_ITERATIONS = 18
# Where A skips entries, a pulse can fall between the samples. The unexplained share of y then
# counts this many times, so that only a fit to 30 dB is called reliable. Chosen by experiment.
_SKIPPED_ENTRIES_FACTOR = 30.0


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
            the second where the first fails. A scalar prior object is the family and the first
            guess of the fit. With what :func:`learn_prior` gives, only the noise is fitted.
        basis: where x is sparse: "dct", a wavelet such as "db4", or a matrix Ψ with x = Ψ c.
        noise_variance: σ² if it is known. It is then used as given, and never tuned.
        likelihood: how y comes from A x, if not by Gaussian noise. Its parameters, the noise
            among them, are only first guesses.

    >>> from unrolled_vamp import BernoulliGaussian
    >>> A = torch.randn(100, 200, generator=torch.Generator().manual_seed(0))
    >>> x = BernoulliGaussian(density=0.1).sample(200, generator=1)
    >>> result = reconstruct(A, A @ x)
    >>> torch.allclose(result.estimate, x, atol=1e-4), bool(result.reliable)
    (True, True)
    """
    device = y.device if isinstance(y, Tensor) else None
    reconstructor = Reconstructor(A, prior=prior, basis=basis, likelihood=likelihood, device=device)
    result = reconstructor(y, noise_variance)
    # A prior that relates the entries to each other is meant to fill in those that y misses.
    is_separable = isinstance(prior, str) or prior.separable
    if is_separable and result.undetermined is not None and result.undetermined.any():
        warnings.warn(describe_undetermined(result.undetermined), stacklevel=2)
    return result


class Reconstructor:
    """:func:`reconstruct` for many calls with one matrix, which is factorized once.

    It takes the arguments of :func:`reconstruct`, and the ``device`` to work on. A call takes y,
    shaped (*batch, M), and optionally its noise variance.

    >>> recover = Reconstructor([[2.0, 1.0], [1.0, 3.0]])
    >>> recover([[3.0, 4.0], [4.0, 2.0]], noise_variance=0).estimate.round().abs().tolist()
    [[1.0, 1.0], [2.0, 0.0]]
    """

    shapes: Operator
    """An operator with the shapes of x and y."""
    undetermined: Tensor | None
    """As in :class:`Recovery`."""

    @torch.no_grad()
    def __init__(
        self,
        A: Any,
        *,
        prior: str | Denoiser = "auto",
        basis: str | TensorLike | None = None,
        likelihood: Likelihood | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self.likelihood, self._compiled = likelihood, False
        self._is_given = isinstance(prior, Denoiser)
        if isinstance(prior, Denoiser):
            if basis is not None:
                raise InputError(
                    "basis does not go with a prior object, which describes x itself. Pass A Ψ as "
                    "the matrix, or name the prior: 'auto', 'sparse' or 'mixture'."
                )
            self._network = tuned_network(A, prior, likelihood).to(device)
            self.shapes = self._network.operator_for(None)
            self.device, self.undetermined = self.shapes.device, find_undetermined(self.shapes)
            return
        check_names("prior", [prior], PRIORS)
        matrix = as_matrix(A).to(device)
        self._is_random = isinstance(A, Ensemble) or getattr(A, "isotropic", False)
        self.shapes = A if isinstance(A, Operator) else Operator((matrix.shape[1],), (len(matrix),))
        # For real x, each part of a complex y is an equation, and bears half of the noise.
        self._parts = self.shapes.equations // self.shapes.rows
        if self._parts > 1 and likelihood and not likelihood.keeps_parts:
            raise InputError("With this likelihood, pass real x's complex matrix as a plain array.")
        matrix, rounding = as_equations(matrix, self.shapes), torch.finfo(matrix.dtype).eps
        self.basis, self._skips_entries = None, basis is not None and not matrix.any(0).all()
        if basis is not None:
            self.basis = basis_matrix(basis, self.shapes.input_shape).to(matrix.device)
            matrix = in_basis(to_double(matrix), self.basis, rounding)
        self.design = Design(matrix, rounding)
        self.device, self.undetermined = matrix.device, self.design.undetermined
        # This network never runs. It checks y and turns it into a Problem.
        self._network = VAMP(
            self.design.operator,
            Gaussian(),
            likelihood=likelihood,
            self_tuning=True,
            balance=False,
            depth=1,
        )
        self._steps = plan(self.design, prior, self._network.likelihood)
        self.chunk_size = chunk_size(max(matrix.shape), matrix.device)

    def expect(self, count: int) -> None:
        """Compile the first attempt's layer, if ``count`` more signals will repay the wait."""
        if not (self._compiled or self._is_given):
            attempt, layer = next(iter(self._steps.items()))
            work = count * self.design.operator.columns * _USUAL_ITERATIONS
            self._steps[attempt] = compiled_if_repaid(layer, work)
            self._compiled = self._steps[attempt] is not layer

    @torch.no_grad()
    def __call__(self, y: TensorLike, noise_variance: float | None = None) -> Recovery:
        """Recover each signal of y. A ``noise_variance`` is used as given, and never tuned."""
        if noise_variance is not None:
            noise_variance = check_number("noise_variance", noise_variance, low=0)
        y = self.shapes.check_measurements(y)
        with full_precision(torch.empty(0, device=self.device)):
            fields = self._recover(y, noise_variance)
        if noise_variance is not None:  # The layers work with no less than y's rounding error.
            fields["noise_variance"] = torch.full_like(fields["noise_variance"], noise_variance)
        undetermined = None if self.undetermined is None else self.undetermined.to(y.device)
        return Recovery(**fields, undetermined=undetermined)

    def _recover(self, y: Tensor, noise_variance: float | None) -> dict[str, Any]:
        """The result's fields by name, on y's device. The inclusions may still be functions."""
        if self._is_given:
            found = network_fields(
                self._network, y.to(self.device), noise_variance, self.undetermined
            )
            return {name: field.to(y.device) for name, field in found.items()}
        batch = y.shape[: -len(self.shapes.output_shape)]
        self.expect(batch.numel())
        pieces = y.reshape(batch.numel(), *self.shapes.output_shape).split(self.chunk_size)
        parts, statistics = zip(
            *(self._recover_chunk(p, noise_variance) for p in pieces), strict=True
        )
        later = functools.partial(
            entry_fields, self.design, self.basis, statistics, batch, self.shapes.input_shape
        )
        return dict.fromkeys(FIELDS, later) | {
            name: torch.cat([part[name] for part in parts]).reshape((*batch, *first.shape[1:]))
            for name, first in parts[0].items()
        }

    def _recover_chunk(
        self, y: Tensor, noise_variance: float | None
    ) -> tuple[dict[str, Tensor], EntryStatistics]:
        """The fields of a chunk of signals, and what its inclusions need, on y's device."""
        design, likelihood, home = self.design, self._network.likelihood, y.device
        problem, scale = self._scaled_problem(
            self.shapes.as_equations(y.to(self.device)), noise_variance
        )
        is_solvable = (scale > 0).squeeze(1)
        best = solve(design, self._steps, problem, is_solvable, likelihood)
        calibration = self._calibration(problem, best)
        corrected = calibration.corrected(best.variance * design.weights, 1) / design.weights
        estimate, variance = design.expand(best.estimate, corrected)
        if self.basis is not None:
            estimate, variance = matmul(estimate, self.basis.T), variance @ abs2(self.basis).T
        variance, predicted, verdict = self._judge(
            best, problem, scale.squeeze(1), estimate, variance, calibration.cutoff
        )
        numbers = {
            "estimate": (estimate * scale).unflatten(1, self.shapes.input_shape),
            "variance": (variance * scale * scale).unflatten(1, self.shapes.input_shape),
            "predicted_nmse": predicted,
            "noise_variance": (best.noise_variance * scale * scale).squeeze(1) * self._parts,
        }
        fields = {name: to_precision(field, problem.y) for name, field in numbers.items()}
        fields |= {"verdict": verdict, "iterations": best.iterations * is_solvable}
        statistics = EntryStatistics(
            active=best.active,
            centre=best.centre,
            centre_variance=to_precision(best.centre_variance, best.active),
            modes=best.modes,
            unreachable=best.unreachable,
            known_noise=problem.noise_variance * (problem.noise_is_known and likelihood is None),
            scale=scale,
            needs_sampling=needs_sampling(design, best) & is_solvable,
        )
        return (
            {name: field.to(home) for name, field in fields.items()},
            EntryStatistics(*(field.to(home) for field in statistics)),
        )

    def _calibration(self, problem: Problem, best: Outcome) -> Calibration:
        """What a simulation shows of the errors. Under a random matrix the variances are true."""
        if self._is_random and self.likelihood is None:
            return Calibration()

        def solve_all(drawn: Problem) -> Outcome:
            wanted = torch.ones(len(drawn.y), dtype=torch.bool, device=self.device)
            return solve(self.design, self._steps, drawn, wanted, self._network.likelihood)

        return simulate_errors(solve_all, self._network, problem, best, self.design.weights)

    def _scaled_problem(self, y: Tensor, noise_variance: float | None) -> tuple[Problem, Tensor]:
        """The problem for y / scale, so that no square overflows, and that scale, (count, 1).

        The scale is 0 where y and the noise are zero, and NaN where y is not finite. Such signals
        are replaced by ones, and multiplying their results by the scale gives 0 or NaN.
        """
        noise = (self._network.noise_variance if noise_variance is None else noise_variance) or 0.0
        noise, rounding = noise / self._parts, torch.finfo(y.dtype).eps ** 2 / 12
        is_finite = y.isfinite().all(1, keepdim=True)
        if self.likelihood is None:
            y = to_precision(y, y)
            peak = y.abs().amax(1, keepdim=True).clamp_min(noise**0.5)
            scale = peak.double().where(is_finite, torch.nan)
            y = torch.where(scale > 0, y / peak, 1.0)
            noises = (
                (noise / scale / scale).nan_to_num(0).clamp_min(rounding * abs2(y).mean(1, True))
            )
        else:  # A likelihood fixes the units of y.
            scale = is_finite.double().where(is_finite, torch.nan)
            noises = torch.full_like(scale, noise)
        problem = self._network.make_problem(y, noise_variance=noises)
        return problem._replace(noise_is_known=noise_variance is not None), scale

    def _judge(
        self,
        best: Outcome,
        problem: Problem,
        scale: Tensor,
        estimate: Tensor,
        variance: Tensor,
        cutoff: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The variances with the error in x's size added, the predicted NMSE and the verdict."""
        design, likelihood, is_solvable = self.design, self._network.likelihood, scale > 0
        energy = abs2(estimate).sum(1)
        # Under nearly separable outcomes most of the error is in x's size, which VAMP misses.
        size_nmse, worst = size_doubt(likelihood, problem, best.estimate, best.variance)
        is_unscaled = (worst > RELIABLE_NMSE) & best.is_good
        size_nmse = size_nmse.nan_to_num(1.0).clamp_max(1) * ~is_unscaled
        variance = variance + size_nmse.unsqueeze(1) * abs2(estimate)
        error = variance.sum(1) * is_solvable
        # Under a wide matrix, the noise that tuning found may really be a dense part of x.
        noise_share = (best.noise_variance / problem.output_power).squeeze(1)
        may_hide = likelihood is None and design.operator.rank < design.operator.columns
        hidden = noise_share * energy * is_solvable * (may_hide and not problem.noise_is_known)
        hidden = hidden * (_SKIPPED_ENTRIES_FACTOR if self._skips_entries else 1.0)
        # Merged or dropped columns are the cause if the fit was good, or if they double its error.
        is_undetermined = design.undetermined.any() & (best.is_good | (error > 2 * best.error))

        def refit(other: Problem) -> Tensor:
            return solve(design, self._steps, other, is_solvable.new_zeros(()), None).estimate[None]

        ratio = (error / (RELIABLE_NMSE * energy)).where(is_solvable & ~is_undetermined, 0)
        fit = problem, best.estimate[None], best.noise_variance, ratio
        return variance, *judge(
            error,
            energy,
            ~scale.isnan(),
            Health(*(best.health.T & is_solvable)),
            # Told the noise, a tuned prior absorbs any fault, whatever residual it ends with.
            objections=[] if likelihood else residual_cases(*fit, refit, absorbed=1.5),
            causes=[
                (is_unscaled, Verdict.UNSCALED),
                (is_undetermined, Verdict.UNDETERMINED),
                (best.ambiguous, Verdict.AMBIGUOUS),
                (best.weak, Verdict.WEAK_COLUMNS),
                ((noise_share > NOISY_SHARE) | (3 * size_nmse * energy > error), Verdict.NOISY),
                (best.is_good, Verdict.UNMEASURED),
                (True, Verdict.TOO_DENSE),
            ],
            allowed=min(RELIABLE_NMSE, cutoff) * energy,
            blind_spots=[
                (design.is_zero.any(), Verdict.UNDETERMINED),
                (is_unscaled, Verdict.UNSCALED),
                (error + hidden > RELIABLE_NMSE * energy, Verdict.UNKNOWN),
            ],
        )
