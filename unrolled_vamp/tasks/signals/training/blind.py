"""A prior from measurements alone, by expectation-maximization (EM) with VAMP as its E-step."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from unrolled_vamp.core.checks import check_finite, check_number
from unrolled_vamp.core.chunks import chunks
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import abs2, matmul, seeded, to_double, to_precision
from unrolled_vamp.evaluation.assessment import assess_run
from unrolled_vamp.evaluation.calibration import Calibration
from unrolled_vamp.evaluation.result import Assessment
from unrolled_vamp.io.atomic import expand_home
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.operators.convert import as_operator
from unrolled_vamp.operators.matrices.dense import Dense
from unrolled_vamp.tasks.signals.learned import MAX_LENGTH, LearnedPrior
from unrolled_vamp.tasks.signals.levels import levels_of
from unrolled_vamp.tasks.signals.neural import MIN_LENGTH
from unrolled_vamp.tasks.signals.starts import equations_matrix
from unrolled_vamp.tasks.signals.training.denoising import (
    PosteriorLoss,
    posterior_stage,
    untrained_cnn,
)
from unrolled_vamp.tasks.signals.training.identification import (
    check_identifiable,
    fit_scalar,
    fit_stationary,
)
from unrolled_vamp.training.data import Batch, Data
from unrolled_vamp.training.fitting import FitOptions, Run, fit
from unrolled_vamp.training.run.folder import holds_a_run
from unrolled_vamp.training.sections import Array

# The rounds of EM for the CNN, and the share of a full training in each. Chosen by experiment.
_ROUNDS, _ROUND_SHARE = 6, 0.12
# The entries of x that each round recovers, and that cross-validation judges. Both bound the cost.
_RECOVERED_ENTRIES, _JUDGED_ENTRIES = 2**19, 2**16
# The gains in dB that a scalar prior and a CNN must show over the simpler model, since
# cross-validation is noisy, and the scalar prior's gain beyond which no CNN is tried. All three
# were chosen by experiment.
_SCALAR_MARGIN_DB, _CNN_MARGIN_DB, _DECISIVE_DB = 0.3, 0.2, 3.0


class RecoveredSignals(Data):
    """Posterior means with white noise added, which stand in for samples of the true signals.

    The noise has half the posterior's deviation. The true errors are not white, and in experiments
    the whole deviation taught the CNN to blur.
    """

    estimates: Array
    variances: Array

    def draw(self, network: nn.Module, count: int, generator: torch.Generator) -> Batch:
        rows = torch.randint(len(self.estimates), (count,), generator=generator)
        noise = torch.randn(
            self.estimates[rows].shape, generator=generator, dtype=self.estimates.dtype
        )
        x = self.estimates[rows] + 0.5 * self.variances[rows].sqrt() * noise
        return Batch(x, x)


class CrossValidation(PosteriorLoss):
    """Estimates a prior's NMSE without the true signals, from rows of A that VAMP does not see."""

    error_name = "predicted NMSE"
    matrix: Array
    y: Array
    noise_variance: float

    @torch.no_grad()
    def errors(self, network: Any, batch: Batch | None = None, data: Data | None = None) -> Tensor:
        """For an unseen row a, |a (x̂ − x)|² is on average ‖a‖² times the error per entry.

        Each of up to four folds leaves out a twelfth of the rows. The error with all the rows is
        smaller, by the ratio of the variances that VAMP reports with and without them.
        """
        (rows, columns), noise = self.matrix.shape, self.noise_variance
        order, held = torch.randperm(rows, generator=seeded(0, "rows")), max(1, rows // 12)
        observed = reported = 0.0
        for fold, y in enumerate(self.y.tensor_split(min(4, rows // held))):
            out = torch.isin(torch.arange(rows), order[fold * held : (fold + 1) * held])
            result = _with_variances(VAMP(self.matrix[~out], network, noise).to("cpu"), y[:, ~out])
            predicted = matmul(result.estimate, to_precision(self.matrix[out], y).T)
            misfit = float(abs2(y[:, out] - predicted).mean())
            excess = max(misfit - noise, 0.05 * misfit)  # Chance can make the difference negative.
            observed += len(y) * columns * excess / float(abs2(self.matrix[out]).sum(1).mean())
            reported += float(result.variance.sum())
        result = _with_variances(VAMP(self.matrix, network, noise).to("cpu"), self.y)
        error = observed * min(1.0, float(result.variance.sum()) / reported)
        nmse = error / (error + float(abs2(result.estimate).sum()))
        return torch.tensor([nmse]).nan_to_num(math.inf, math.inf)


def learn_from_measurements(
    measurements: Any,
    operator: Any,
    noise_variance: float | None,
    steps: int | None,
    say: Callable[[str], None],
    options: FitOptions,
) -> Run:
    """Fit a Gaussian and a scalar prior to y, and then try a CNN on the signals they recover."""
    matrix, y, noise = _equations(measurements, operator, noise_variance)
    check_identifiable(matrix, finds_noise=noise is None)
    dense, length, power = Dense(matrix), matrix.shape[1], abs2(y).mean()
    gaussian, gaussian_noise = fit_stationary(matrix, y, noise)
    scalar, scalar_noise = fit_scalar(dense, y, noise)
    # The signals' levels vary as those of y do, around the mean square of the fitted Gaussian.
    mean, variance = gaussian.moments()
    levels = levels_of(y * ((abs2(mean).mean() + variance) / power).sqrt())
    # From here on float32 is enough, unless the units are so extreme that squares would overflow.
    y = to_precision(y, torch.empty(0)) if 1e-18 < power < 1e18 else y

    def validation(noise: float) -> CrossValidation:
        some = y[:: math.ceil(len(y) * length / _JUDGED_ENTRIES)]
        return CrossValidation(matrix=matrix, y=some, noise_variance=noise)

    def error_db(name: str, prior: LearnedPrior, noise: float) -> float:
        error = 10 * math.log10(validation(noise).errors(prior))
        say(f"{error:8.1f} dB  {name}")
        return error

    def recovered(prior: LearnedPrior, noise: float, turn: int) -> RecoveredSignals:
        """The E-step. If there are many signals, each round recovers another part of them."""
        net, stride = VAMP(dense, prior, noise), math.ceil(len(y) * length / _RECOVERED_ENTRIES)
        results = [
            _with_variances(net, some) for some in chunks(y[turn % stride :: stride], 8 * length)
        ]
        return RecoveredSignals(
            estimates=torch.cat([result.estimate for result in results]),
            variances=torch.cat([result.variance for result in results]),
            validation_size=8,
        )

    say(f"Trying models on {len(y):,} signals (predicted NMSE, from measurements left out):")
    linear, entrywise = (LearnedPrior(model, length, levels) for model in (gaussian, scalar))
    linear_error = error_db("linear estimator", linear, gaussian_noise)
    scalar_error = error_db("scalar prior", entrywise, scalar_noise)
    name, error, prior, noise = (
        ("scalar prior", scalar_error, entrywise, scalar_noise)
        if scalar_error < linear_error - _SCALAR_MARGIN_DB
        else ("linear estimator", linear_error, linear, gaussian_noise)
    )
    stages, turn = [], 0
    if length >= MIN_LENGTH and error > linear_error - _DECISIVE_DB:
        model = untrained_cnn(gaussian, options.get("seed", 0))
        cnn, stage = (
            LearnedPrior(model, length, levels),
            posterior_stage(model, steps, _ROUND_SHARE),
        )
        for turn in range(_ROUNDS - 1):  # The last round is the final run, below.
            data = recovered(cnn if turn else linear, gaussian_noise, turn)
            fit(cnn, data, stage, **_round_options(options, turn + 1))
            cnn_error = error_db(f"CNN, round {turn + 1} of {_ROUNDS}", cnn, gaussian_noise)
            if cnn_error > error - _CNN_MARGIN_DB:
                break
        else:
            name, prior, noise, stages = "CNN", cnn, gaussian_noise, [stage]
    say(f"Chosen: {name}.")
    options["notes"] = {"choice": name, "noise_variance": noise, **(options.get("notes") or {})}
    data = recovered(prior, noise, turn + 1)
    return fit(prior, data, stages, validate_by=validation(noise), **options)


def _round_options(options: FitOptions, number: int) -> FitOptions:
    """Each round but the last is a run of its own, in a folder inside that of the final run."""
    parent = options.get("folder")
    folder = None if parent is None else expand_home(parent) / f"round-{number}"
    resume = bool(options.get("resume") and folder and holds_a_run(folder))
    return options | FitOptions(folder=folder, resume=resume, seed=options.get("seed", 0) + number)


def _equations(
    measurements: Any, operator: Any, noise: float | None
) -> tuple[Tensor, Tensor, float | None]:
    """A (M, N) and y (count, M) in double precision, both real or both complex, and σ²."""
    operator = as_operator(operator, solves=False)
    matrix = equations_matrix(operator).cpu()
    y = to_double(operator.check_measurements(check_finite("measurements", measurements)).detach())
    y = operator.as_equations(y.reshape(-1, *operator.output_shape)).cpu()
    if len(y) < 10 or len(matrix) < 4 or not (y != y[0]).any():
        raise InputError(
            "Learning from measurements alone needs at least 10 different signals of 4 "
            f"measurements or more, not {len(y)} of {len(matrix)}. For a few sparse ones, use "
            "reconstruct."
        )
    if len(operator.input_shape) > 1 or matrix.shape[1] > MAX_LENGTH:
        raise InputError(f"The signals must be vectors of at most {MAX_LENGTH:,} entries.")
    if noise is not None:
        noise = check_number("noise_variance", noise, low=0) * operator.rows / operator.equations
    dtype = torch.promote_types(matrix.dtype, y.dtype)
    return matrix.to(dtype), y.to(dtype), noise


@torch.no_grad()
def _with_variances(net: VAMP, y: Tensor) -> Assessment:
    """The estimates with the network's own variances. No simulation corrects them."""
    return assess_run(net, net.run(net.make_problem(y)), Calibration())
