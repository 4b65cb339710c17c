"""A network's measured error, layer by layer, beside state evolution and the baselines."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_count, check_finite, check_number
from unrolled_vamp.core.errors import InputError, OutsideTheory
from unrolled_vamp.core.tensors import TensorLike, abs2, decibels, seeded, to_double
from unrolled_vamp.evaluation import comparisons
from unrolled_vamp.evaluation.assessment import assess
from unrolled_vamp.evaluation.comparisons import Sample, nmse_db
from unrolled_vamp.evaluation.result import confidence_interval
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.networks.base import Network
from unrolled_vamp.networks.health import health
from unrolled_vamp.operators.workspace import WarmStart
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.theory.concentration.study import finite_size_band
from unrolled_vamp.theory.evolution.matrices import has_complex_signals
from unrolled_vamp.theory.evolution.noise import sample_noise
from unrolled_vamp.theory.evolution.prediction import Prediction
from unrolled_vamp.theory.evolution.recursion import state_evolution

__all__ = ["NORMAL_SCORES", "Evaluation", "evaluate", "nmse_db"]

NORMAL_SCORES = torch.linspace(-3.5, 3.5, 29, dtype=torch.float64)
_LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_SHOWN_ENTRIES = 1024  # A plot cannot resolve more, so a longer signal is shown only this far.
_CHUNK_ENTRIES = 2**19
_MAX_DRAWN_ENTRIES = 2**28
_MAX_BASELINE_COLUMNS = 4096
_MAX_PREDICTED_ENTRIES = 2**21
_MAX_BAND_COLUMNS = 2048
_BAND_WORK = 10**8  # runs × N × depth², which takes a few seconds


@dataclass(frozen=True)
class Evaluation:
    """Errors in dB. The lists have one entry for each layer; None means "does not apply"."""

    signals: int
    nmse_db: list[float]
    """Σ‖x̂ − x‖² / Σ‖x‖² over the signals."""
    median_nmse_db: list[float]
    """The median of each signal's own NMSE."""
    predicted_nmse_db: list[float] | None
    no_prediction_reason: str | None
    band_db: list[tuple[float, float]] | None
    """Where 95% of single runs' MSE / E|x|² falls at this N, if the theory's assumptions hold."""
    within_band: list[float] | None
    """The share of the signals inside that band. Well under 0.95 means a broken assumption."""
    input_quantiles: list[list[float]]
    """Quantiles of r − x, over each signal's own RMS, at ``NORMAL_SCORES``: equal if Gaussian."""
    known_support_db: float | None
    best_linear_db: float | None
    baselines_db: dict[str, list[float]]
    diverged: int
    """How many runs diverged, oscillate or fit y worse than zero does."""
    prediction_method: str | None = None
    """As :attr:`Prediction.method`."""
    claimed_nmse_db: float | None = None
    """The last layer's NMSE by the variances of :func:`assess`, which does not see x."""
    coverage: dict[float, float] | None = None
    """For each level, such as 0.95, the share of x's entries inside the band of that level."""
    shown: list[list[list[float]]] = field(default_factory=list, repr=False)
    """The best, a typical and the worst signal, each as x, x̂ and the two ends of the 95% band."""
    short_solves: int = 0
    """How many of the first layers stopped conjugate gradients early, for at least one signal.

    Those layers and the next few lag behind the prediction, which is for full solves.
    """


class _Measured(NamedTuple):
    errors: Tensor
    quantiles: list[list[float]]
    failures: int
    short_solves: int


@torch.no_grad()
def evaluate(
    net: Network,
    signals: Prior | TensorLike,
    noise_variance: float | None = None,
    *,
    measurements: TensorLike | None = None,
    operator: Any = None,
    examples: TensorLike | None = None,
    baselines: Collection[str] | Mapping[str, str | Network] = (),
    likelihood: Likelihood | None = None,
    count: int = 1000,
    seed: int = 0,
) -> Evaluation:
    """Measure each layer's error and the error bars' coverage, beside what is predicted.

    Args:
        net: the network.
        signals: true signals, shaped (count, N), or a prior to draw ``count`` of them from.
        noise_variance: the true σ²; by default the one that the network assumes.
        measurements: the signals' own y, shaped (count, M); by default y = A x + w is simulated.
        operator: A, for a network that has none.
        examples: other signals, to fit the best linear (Wiener) estimator to. Without them it
            takes the mean and covariance that a learned prior holds, or else is cross-validated
            on ``signals``, if there are at least 2 N.
        baselines: names from "ista", "fista", "no-onsager" and "no-onsager-fresh", or a mapping
            from labels to such names or to other networks, such as a trained LISTA.
        likelihood: the true one; by default the network's own.

    >>> from unrolled_vamp import VAMP, BernoulliGaussian, IIDGaussian
    >>> prior = BernoulliGaussian(density=0.1)
    >>> result = evaluate(VAMP(IIDGaussian(100, 200), prior, 2e-5), prior, count=20)
    >>> result.median_nmse_db[-1] < -40 < result.best_linear_db
    True
    """
    if hasattr(net, "llr"):
        raise InputError(
            "A detector is judged by its errors: run unrolled-vamp error-rate --model."
        )
    if not isinstance(baselines, Mapping):
        baselines = {
            name: name for name in ([baselines] if isinstance(baselines, str) else baselines)
        }
    if (untuned := net.untuned()) is not net:
        baselines = {"untuned": untuned, **baselines}
    comparisons.check_baselines(baselines.values())
    if noise_variance is None:
        noise_variance = net.noise_variance if likelihood is None else likelihood.noise_variance
    sample = _sample(net, signals, noise_variance, measurements, operator, likelihood, count, seed)
    measured, x = _measure(net, sample), sample.x
    energies = abs2(to_double(x)).flatten(1).sum(1)
    prediction, reason = _prediction(net, sample, likelihood)
    band = None if prediction is None else _band(net, sample, prediction, seed)
    within = None
    if band is not None and sample.prior is not None:
        errors = (measured.errors / x[0].numel()).cpu() / float(sample.prior.power())
        within = ((band[:, :1] <= errors) & (errors <= band[:, 1:])).double().mean(1).tolist()
    linear = noise_variance is not None and net.likelihood is None
    linear &= x.ndim == 2 and x.shape[1] <= _MAX_BASELINE_COLUMNS
    return Evaluation(
        len(x),
        decibels(measured.errors.sum(1) / energies.sum()).tolist(),
        decibels((measured.errors / energies)[:, energies > 0].nanmedian(1).values).tolist(),
        None if prediction is None else decibels(prediction.nmse).tolist(),
        reason,
        None if band is None else [(low, high) for low, high in decibels(band).tolist()],
        within,
        measured.quantiles,
        comparisons.known_support_db(sample) if linear else None,
        comparisons.best_linear_db(sample, examples, net) if linear else None,
        {key: comparisons.baseline_db(sample, each, net, seed) for key, each in baselines.items()},
        measured.failures,
        None if prediction is None else prediction.method,
        *_error_bars(net, sample),
        measured.short_solves,
    )


def _sample(
    net: Network,
    signals: Prior | TensorLike,
    noise: float | None,
    measurements: TensorLike | None,
    matrix: Any,
    likelihood: Likelihood | None,
    count: int,
    seed: int,
) -> Sample:
    operator, generator = net.operator_for(matrix), seeded(seed, "evaluation")
    noise = None if noise is None else check_number("noise_variance", noise, low=0)
    prior = signals if isinstance(signals, Prior) else None
    if prior is not None:
        count = check_count("count", count, high=_MAX_DRAWN_ENTRIES // operator.columns)
        dtype = torch.complex64 if has_complex_signals(operator) else torch.float32
        signals = prior.sample((count, *operator.input_shape), generator, dtype)
    x = check_finite("signals", signals).to(operator.device)
    y = operator(x)
    x, y = x.reshape(-1, *operator.input_shape), y.reshape(-1, *operator.output_shape)
    if not x.any():
        raise InputError("The signals are all zero, so their NMSE is not defined.")
    if measurements is not None:
        y = operator.check_measurements(check_finite("measurements", measurements))
        y = y.reshape(-1, *operator.output_shape).to(operator.device)
        if len(y) != len(x):
            raise InputError(f"There are {len(x)} signals but {len(y)} measurements.")
    elif noise is None:
        raise InputError("The network assumes no noise variance, so give the true noise_variance.")
    elif net.likelihood is not None:
        y = (likelihood or net.likelihood).sample(y, generator, noise)
    else:
        y = y + sample_noise(noise, y, generator)
    return Sample(operator, x, y, noise, prior)


def _measure(net: Network, sample: Sample) -> _Measured:
    size = max(1, _CHUNK_ENTRIES // sample.operator.columns)
    errors: list[Tensor] = []
    quantiles, failures, short_solves = [], 0, 0
    for x, y in zip(sample.x.split(size), sample.y.split(size), strict=True):
        problem = net.make_problem(y, sample.operator, sample.told(net))
        per_layer = []
        for run in net.runs(problem):
            state = run.state
            per_layer.append(abs2(to_double(net.aligned(state.estimate, x) - x)).flatten(1).sum(1))
            warm_start = state.find(WarmStart)
            if warm_start and warm_start.precision is not None and warm_start.precision.any():
                short_solves = max(short_solves, len(per_layer))
            if not errors:
                quantiles.append(_quantiles(net.aligned(state.noisy.value, x) - x))
        errors.append(torch.stack(per_layer))
        failures += int(health(run, net.likelihood).failed.sum())
    return _Measured(torch.cat(errors, 1), quantiles, failures, short_solves)


def _error_bars(
    net: Network, sample: Sample
) -> tuple[float | None, dict[float, float] | None, Any]:
    """The last three fields of an :class:`Evaluation`, from evenly spaced signals if they are many.

    Of complex signals, the real part is counted and shown.
    """
    some = slice(None, None, math.ceil(sample.x.numel() / _CHUNK_ENTRIES))
    x, found = sample.x[some], assess(net, sample.y[some], sample.operator, sample.told(net))
    estimate, deviation = net.aligned(found.estimate, x), found.variance.sqrt()
    low, high = confidence_interval(estimate, deviation, 0.95)
    nmse = abs2(estimate - x).flatten(1).sum(1) / abs2(x).flatten(1).sum(1)
    # A signal of zeros has no NMSE. It sorts last, and is shown only if there is no other.
    ranked = nmse.argsort()[: max(1, int(x.flatten(1).any(1).sum()))]
    curves = torch.stack([each.real.flatten(1) for each in (x, estimate, low, high)], 1)
    shown = curves[ranked[[0, len(ranked) // 2, -1]], :, :_SHOWN_ENTRIES].tolist()
    if found.predicted_nmse.isnan().all():
        return None, None, shown
    coverage = {}
    for level in _LEVELS:
        low, high = confidence_interval(estimate, deviation, level)
        coverage[level] = float(((low.real <= x.real) & (x.real <= high.real)).double().mean())
    return (
        float(decibels(found.variance.double().sum() / abs2(to_double(x)).sum())),
        coverage,
        shown,
    )


def _quantiles(errors: Tensor) -> list[float]:
    values = errors.real.flatten(1)
    values = values[: max(1, 2**16 // values.shape[1]), : 2**20].double().cpu()
    scores = values / values.square().mean(1, keepdim=True).sqrt()
    return scores.nanquantile(torch.special.ndtr(NORMAL_SCORES)).tolist()


def _prediction(
    net: Network, sample: Sample, likelihood: Likelihood | None
) -> tuple[Prediction | None, str | None]:
    operator, x, _, noise, prior = sample
    if noise is None:
        return None, "State evolution needs the true noise variance."
    some = x[:: -(-len(x) * max(x[0].numel(), 2048) // _MAX_PREDICTED_ENTRIES)]
    try:
        return state_evolution(net, prior or some, noise, operator, likelihood=likelihood), None
    except OutsideTheory as error:
        return None, str(error)


def _band(net: Network, sample: Sample, prediction: Prediction, seed: int) -> Tensor | None:
    """(depth, 2) in units of E|x|². A large N takes a smaller one's band, narrowed as 1/√N."""
    operator, _, _, noise, prior = sample
    size = min(operator.columns, _MAX_BAND_COLUMNS)
    trials = min(1000, _BAND_WORK // (size * net.depth**2))
    if prior is None or net.is_exact or trials < 80 or size < 8:
        return None
    try:
        band = finite_size_band(net, prior, noise, operator, size=size, trials=trials, seed=seed)
    except OutsideTheory:
        return None
    ratios = torch.stack([band.low, band.high], 1) / prediction.mse.cpu()[:, None]
    return prediction.nmse.cpu()[:, None] * ratios ** (size / operator.columns) ** 0.5
