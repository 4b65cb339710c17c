"""``reconstruct`` for one matrix, under a sparse prior that is fitted to each signal."""

import functools
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import abs2, to_double, to_precision
from unrolled_vamp.deploy.compilation import compiled_if_repaid
from unrolled_vamp.evaluation.calibration import Calibration
from unrolled_vamp.evaluation.residual import residual_cases
from unrolled_vamp.evaluation.result import Recovery
from unrolled_vamp.evaluation.verdict import NOISY_SHARE, RELIABLE_NMSE, Verdict, judge
from unrolled_vamp.layers.output import size_doubt
from unrolled_vamp.likelihoods.additive import (
    OUTLIERS_GUESS,
    GaussianNoise,
    Outliers,
    WeightedNoise,
)
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.networks.health import Health
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.priors.mixtures import Gaussian
from unrolled_vamp.tasks.sparse.attempts import plan, solve
from unrolled_vamp.tasks.sparse.audit import Outcome
from unrolled_vamp.tasks.sparse.bootstrap import simulate_errors
from unrolled_vamp.tasks.sparse.candidates import Observed
from unrolled_vamp.tasks.sparse.design import Design
from unrolled_vamp.tasks.sparse.equations import Equations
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


def positive_median(weights: Tensor, axis: int) -> Tensor:
    """The median of the weights above 0 along an axis, which is kept. It is 0 if there are none."""
    return weights.where(weights > 0, torch.nan).nanmedian(axis, keepdim=True).values.nan_to_num()


class FittedPrior:
    """The attempts on one set of ``equations``, and the verdicts on them.

    y is (count, equations). If their ``matrix`` is given, without the basis, it is factorized.

    Weights that differ from signal to signal enter as a likelihood, so that all signals share the
    one factorization. They do not go with another ``likelihood``.
    """

    def __init__(
        self,
        equations: Equations,
        matrix: Tensor | None,
        prior: str,
        likelihood: Likelihood | None,
        is_random: bool,
    ) -> None:
        operator, atoms = equations.operator, equations.atoms
        self.shape, self.atoms = operator.input_shape, atoms
        self.prior, self.likelihood, self._is_random = prior, likelihood, is_random
        # A complex measurement of real x has two parts, and each bears half of its noise.
        self._parts, self._compiled = operator.equations // operator.rows, False
        plain = Equations(operator, equations.gains)
        self._skips_entries = atoms is not None and plain.skips_entries()
        # Whether y is x's own samples, with no more of them than x has entries.
        self.is_sampled = plain.rows <= plain.columns and plain.picks_entries()
        rounding = 0.0 if matrix is None else torch.finfo(matrix.dtype).eps
        if matrix is not None and atoms is not None:
            matrix = atoms.measured_by(to_double(matrix), rounding)
        self.design = Design(equations if matrix is None else matrix, rounding)
        self.device = self.design.operator.device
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

    def expect(self, count: int) -> None:
        """Compile the first attempt's layer, if ``count`` more signals will repay the wait."""
        if self.design.is_factorized and not self._compiled:
            attempt, layer = next(iter(self._steps.items()))
            work = count * self.design.operator.columns * _USUAL_ITERATIONS
            self._steps[attempt] = compiled_if_repaid(layer, work)
            self._compiled = self._steps[attempt] is not layer

    def robust_estimate(self, y: Tensor, weights: Tensor | None) -> Tensor:
        """x̂ from the first attempt alone, under noise with outliers."""
        problem, scale = self._scaled_problem(y, None, weights)
        none = y.new_zeros((), dtype=torch.bool, device=self.device)
        if weights is None:
            first = next(iter(self._steps))._replace(robust=True)
            best = solve(self.design, {first: first.layer(self.design, None)}, problem, none, None)
        else:
            best = self._solve(problem, none, Outliers(*OUTLIERS_GUESS))
        estimate, _ = self._expanded(best.estimate, best.variance)
        return (estimate * scale).unflatten(1, self.shape)

    def recover(self, y: Tensor, weights: Tensor | None, noise_variance: float | None) -> Recovery:
        """The result, on y's device."""
        design, home = self.design, y.device
        # Tuning's first guess of σ² suits weights near 1.
        unit = y.real.new_ones(()) if weights is None else positive_median(weights, 1)
        told = None if noise_variance is None else noise_variance / unit.double()
        problem, scale = self._scaled_problem(y, told, None if weights is None else weights / unit)
        is_solvable = (scale > 0).squeeze(1)
        best = self._solve(problem, is_solvable)
        calibration = self._calibration(problem, best)
        corrected = calibration.corrected(best.variance * design.weights, 1) / design.weights
        estimate, variance = self._expanded(best.estimate, corrected)
        variance, predicted, verdict = self._judge(
            best, problem, scale.squeeze(1), estimate, variance, calibration.cutoff
        )
        numbers = {
            "estimate": (estimate * scale).unflatten(1, self.shape),
            "variance": (variance * scale * scale).unflatten(1, self.shape),
            "predicted_nmse": predicted,
            "noise_variance": (best.noise_variance * scale * scale * unit.to(scale)).squeeze(1)
            * self._parts,
        }
        fields = {name: to_precision(field, problem.y) for name, field in numbers.items()}
        fields |= {"verdict": verdict, "iterations": best.iterations * is_solvable}
        is_plain = self.likelihood is None and weights is None
        known_noise = problem.noise_variance * (problem.noise_is_known and is_plain)
        statistics = EntryStatistics(
            estimate=best.estimate.to(home),
            active=best.active.to(home),
            centre=best.centre.to(home),
            centre_variance=to_precision(best.centre_variance, best.active).to(home),
            observed=Observed(best.modes.to(home), best.unreachable.to(home), known_noise.to(home)),
            scale=scale.to(home),
            needs_sampling=needs_sampling(design, best) & is_solvable,
        )
        later: Any = functools.partial(entry_fields, design, self.atoms, statistics, self.shape)
        if not design.is_factorized:
            # A result must not depend on A, which may be in a file or on other ranks.
            later = functools.partial(dict, later())
        known = {name: field.to(home) for name, field in fields.items()}
        return Recovery(
            **known, **dict.fromkeys(FIELDS, later), undetermined=design.undetermined.to(home)
        )

    def _solve(self, problem: Problem, wanted: Tensor, outliers: Outliers | None = None) -> Outcome:
        """:func:`solve`, under the likelihood that the problem's weights make, if it has any."""
        if problem.weights is None:
            return solve(self.design, self._steps, problem, wanted, self._network.likelihood)
        noise = WeightedNoise(outliers or GaussianNoise())
        return solve(self.design, plan(self.design, self.prior, noise), problem, wanted, noise)

    def _expanded(self, estimate: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """The estimate and the variance of x, from those of the design's coefficients."""
        estimate, variance = self.design.expand(estimate, variance)
        if self.atoms is None:
            return estimate, variance
        return self.atoms.synthesize(estimate), self.atoms.spread(variance)

    def _calibration(self, problem: Problem, best: Outcome) -> Calibration:
        """What a simulation shows of the errors. Under a random matrix the variances are true."""
        if self._is_random and self.likelihood is None and problem.weights is None:
            return Calibration()

        def solve_all(drawn: Problem) -> Outcome:
            return self._solve(drawn, torch.ones_like(drawn.power[:, 0], dtype=torch.bool))

        return simulate_errors(solve_all, self._network, problem, best, self.design.weights)

    def _scaled_problem(
        self, y: Tensor, noise_variance: Tensor | None, weights: Tensor | None
    ) -> tuple[Problem, Tensor]:
        """The problem for y / scale, so that no square overflows, and that scale, (count, 1).

        The scale is 0 where y and the noise are zero, and NaN where y is not finite. Such signals
        are replaced by ones, and multiplying their results by the scale gives 0 or NaN.
        """
        given = self._network.noise_variance or 0.0 if noise_variance is None else noise_variance
        noise = torch.as_tensor(given, dtype=torch.float64, device=self.device) / self._parts
        y, rounding = y.to(self.device), torch.finfo(y.dtype).eps ** 2 / 12
        is_finite = y.isfinite().all(1, keepdim=True)
        if self.likelihood is None:
            y = to_precision(y, y)
            peak = y.abs().amax(1, keepdim=True).clamp_min(noise.sqrt().to(y.real))
            scale = peak.double().where(is_finite, torch.nan)
            y = torch.where(scale > 0, y / peak, 1.0)
            noises = (
                (noise / scale / scale).nan_to_num(0).clamp_min(rounding * abs2(y).mean(1, True))
            )
        else:  # A likelihood fixes the units of y.
            scale = is_finite.double().where(is_finite, torch.nan)
            noises = noise.expand_as(scale)
        problem = self._network.make_problem(y, noise_variance=noises)
        weights = None if weights is None else weights.to(problem.power)
        return problem._replace(noise_is_known=noise_variance is not None, weights=weights), scale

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
        gaps = torch.zeros_like(scale) if problem.weights is None else (problem.weights == 0).sum(1)
        rank = (design.operator.rows - gaps).clamp_max(design.operator.rank)
        may_hide = (rank < design.operator.columns) & (
            likelihood is None and not problem.noise_is_known
        )
        loses_entries = (gaps > 0) & self.is_sampled
        factor = torch.where(loses_entries | self._skips_entries, _SKIPPED_ENTRIES_FACTOR, 1.0)
        hidden = noise_share * energy * is_solvable * may_hide * factor
        # Merged or dropped columns are the cause if the fit was good, or if they double its error.
        is_undetermined = design.undetermined.any() & (best.is_good | (error > 2 * best.error))

        def refit(other: Problem) -> Tensor:
            return self._solve(other, is_solvable.new_zeros(())).estimate[None]

        ratio = (error / (RELIABLE_NMSE * energy)).where(is_solvable & ~is_undetermined, 0)
        fit = problem, best.estimate[None], best.noise_variance, ratio
        is_white = likelihood is None and problem.weights is None
        return variance, *judge(
            error,
            energy,
            ~scale.isnan(),
            Health(*(best.health.T & is_solvable)),
            # Told the noise, a tuned prior absorbs any fault, whatever residual it ends with.
            objections=residual_cases(*fit, refit, absorbed=1.5) if is_white else [],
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
                (design.is_zero.any() | loses_entries & (self.atoms is None), Verdict.UNDETERMINED),
                (is_unscaled, Verdict.UNSCALED),
                (error + hidden > RELIABLE_NMSE * energy, Verdict.UNKNOWN),
            ],
        )
