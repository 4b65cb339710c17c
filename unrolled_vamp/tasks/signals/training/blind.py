"""A prior from measurements alone: expectation-maximization, with VAMP as its expectation step."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_finite, check_number
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import abs2, matmul, seeded, to_complex, to_double, to_precision
from unrolled_vamp.evaluation.assessment import assess
from unrolled_vamp.io.atomic import expand_home
from unrolled_vamp.networks.base import Network
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.convert import as_matrix
from unrolled_vamp.operators.matrices.dense import Dense
from unrolled_vamp.tasks.signals.learned import LearnedPrior, levels_of
from unrolled_vamp.tasks.signals.training.choice import neural_prior
from unrolled_vamp.tasks.signals.training.denoising import Bench, posterior_stage
from unrolled_vamp.tasks.signals.training.examples import MAX_LENGTH
from unrolled_vamp.tasks.signals.training.identification import (
    check_identifiable,
    fit_scalar,
    fit_stationary,
)
from unrolled_vamp.training.data import Batch, Data
from unrolled_vamp.training.fitting import FitOptions, Run, fit
from unrolled_vamp.training.losses import Loss
from unrolled_vamp.training.run.folder import holds_a_run
from unrolled_vamp.training.sections import Array

_LEAST_SIGNALS = 10
_ROUNDS, _ROUND_SHARE = 6, 0.12
_RECOVERED_ENTRIES, _JUDGED_ENTRIES = 2**19, 2**16
_DOUBT = 0.5  # of the posterior's deviation: its errors are not white, so the whole would blur


class Recovered(Data):
    """Recovered signals with some of their uncertainty, which stand in for the true ones."""

    estimates: Array
    variances: Array

    def draw(self, network: Network, count: int, generator: torch.Generator) -> Batch:
        rows = torch.randint(len(self.estimates), (min(count, 1024),), generator=generator)
        x = self.estimates[rows]
        x = x + _DOUBT * self.variances[rows].sqrt() * torch.randn(
            x.shape, generator=generator, dtype=x.dtype
        )
        return Batch(x, x)


class CrossValidation(Loss):
    """The NMSE with no truth to compare with: from a few measurements that are left out."""

    error_name = "predicted NMSE"
    matrix: Array
    y: Array
    noise_variance: float

    def __call__(self, network: Network, batch: Batch, data: Data | None) -> Tensor:
        raise NotImplementedError

    def errors(self, network: Network, batch: Batch, data: Data | None) -> Tensor:
        return torch.tensor([self.error(network.denoiser)])

    @torch.no_grad()
    def error(self, prior: Any) -> float:
        """A row a that VAMP has not seen shows |a (x̂ − x)|², which is ‖a‖² times the error.

        VAMP's own variances then tell how much of that error is owed to the missing rows.
        """
        (rows, columns), noise = self.matrix.shape, self.noise_variance
        order, held = torch.randperm(rows, generator=seeded(0, "rows")), max(1, rows // 12)
        shown = claimed = 0.0
        for fold, y in enumerate(self.y.tensor_split(min(4, rows // held))):
            out = torch.isin(torch.arange(rows), order[fold * held : (fold + 1) * held])
            result = assess(VAMP(self.matrix[~out], prior, noise).to("cpu"), y[:, ~out])
            misfit = abs2(y[:, out] - matmul(result.estimate, to_precision(self.matrix[out], y).T))
            excess = max(float(misfit.mean()) - noise, 0.05 * float(misfit.mean()))
            shown += len(y) * columns * excess / float(abs2(self.matrix[out]).sum(1).mean())
            claimed += float(result.variance.sum())
        result = assess(VAMP(self.matrix, prior, noise).to("cpu"), self.y)
        error = shown * min(1.0, float(result.variance.sum()) / claimed)
        share = error / (error + float(abs2(result.estimate).sum()))
        return share if math.isfinite(share) else math.inf


def learn_from_measurements(
    measurements: Any,
    operator: Any,
    noise_variance: float | None,
    steps: int | None,
    say: Callable[[str], None],
    options: FitOptions,
) -> Run:
    """Fit a Gaussian and a scalar prior to y, then try a CNN on what the Gaussian recovers."""
    matrix, y, noise = _equations(measurements, operator, noise_variance)
    check_identifiable(matrix, finds_noise=noise is None)
    dense, length, seed = Dense(matrix), matrix.shape[1], options.get("seed", 0)
    size = float(abs2(y).mean()) ** 0.5
    single = to_precision(y, torch.empty(0)) if 1e-9 < size < 1e9 else y
    levels = levels_of(y * (len(matrix) / abs2(matrix).sum()).sqrt())
    gaussian, gaussian_noise = fit_stationary(matrix, y, noise)
    scalar, scalar_noise = fit_scalar(dense, y, noise)

    def judge(found: float) -> CrossValidation:
        some = single[:: math.ceil(len(y) * length / _JUDGED_ENTRIES)]
        return CrossValidation(matrix=matrix, y=some, noise_variance=found)

    def shown(
        name: str, prior: LearnedPrior, found: float
    ) -> tuple[float, str, LearnedPrior, float]:
        error = 10 * math.log10(judge(found).error(prior))
        say(f"{error:8.1f} dB  {name}")
        return error, name, prior, found

    def recovered(prior: LearnedPrior, found: float, turn: int) -> Recovered:
        stride = math.ceil(len(y) * length / _RECOVERED_ENTRIES)
        net = VAMP(dense, prior, found)
        results = [assess(net, some) for some in single[turn % stride :: stride].split(256)]
        estimates, variances = (
            torch.cat([getattr(r, name) for r in results]) for name in ("estimate", "variance")
        )
        return Recovered(estimates=estimates, variances=variances, validation_size=8)

    say(f"Trying models on {len(y):,} signals (predicted NMSE, from measurements left out):")
    linear = shown("linear estimator", LearnedPrior(gaussian, length, levels), gaussian_noise)
    entrywise = shown("scalar prior", LearnedPrior(scalar, length, levels), scalar_noise)
    error, name, prior, found = entrywise if entrywise[0] < linear[0] - 0.3 else linear
    stages, turn = [], 0
    if length >= 16 and error > linear[0] - 3:
        neural, stage = (
            neural_prior(gaussian, levels, seed),
            posterior_stage(length, steps, _ROUND_SHARE),
        )
        for turn in range(_ROUNDS - 1):
            data = recovered(neural if turn else linear[2], gaussian_noise, turn)
            fit(Bench(neural), data, stage, **_for_round(options, turn))
            tried = shown(f"CNN, round {turn + 1} of {_ROUNDS}", neural, gaussian_noise)[0]
            if tried > error - 0.2:
                break
        else:
            name, prior, found, stages = "CNN", neural, gaussian_noise, [stage]
    say(f"Chosen: {name}.")
    notes = {"choice": name, "noise_variance": found}
    options["notes"] = notes | dict(options.get("notes") or {})
    return fit(
        Bench(prior), recovered(prior, found, turn + 1), stages, validate_by=judge(found), **options
    )


def _for_round(options: FitOptions, turn: int) -> FitOptions:
    """Each round but the last is a run of its own, in a folder inside the last one's."""
    folder: Path | None = None
    if (given := options.get("folder")) is not None:
        folder = expand_home(given) / f"round-{turn + 1}"
    resume = bool(options.get("resume") and folder and holds_a_run(folder))
    return options | FitOptions(
        folder=folder, resume=resume, seed=options.get("seed", 0) + turn + 1
    )


def _equations(
    measurements: Any, operator: Any, noise: float | None
) -> tuple[Tensor, Tensor, float | None]:
    """A (M, N) and y (count, M) in double precision, both real or both complex, and σ²."""
    matrix = to_double(as_matrix(operator)).cpu()
    if not isinstance(operator, Operator):
        operator = Operator((matrix.shape[1],), (len(matrix),))
    y = to_double(operator.check_measurements(check_finite("measurements", measurements)).detach())
    y = operator.as_equations(y.reshape(-1, *operator.output_shape)).cpu()
    matrix = operator.as_equations(matrix.T.unflatten(1, operator.output_shape)).T
    if len(y) < _LEAST_SIGNALS or len(matrix) < 4 or not (y != y[0]).any():
        raise InputError(
            f"Learning from measurements alone needs at least {_LEAST_SIGNALS} different signals "
            f"of 4 measurements or more, not {len(y)} of {len(matrix)}. For a few sparse ones, use "
            "reconstruct."
        )
    if len(operator.input_shape) > 1 or matrix.shape[1] > MAX_LENGTH:
        raise InputError(f"The signals must be vectors of at most {MAX_LENGTH:,} entries.")
    if noise is not None:
        noise = check_number("noise_variance", noise, low=0) * operator.rows / operator.equations
    if y.is_complex() or matrix.is_complex():
        return to_complex(matrix), to_complex(y), noise
    return matrix, y, noise
