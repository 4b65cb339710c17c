"""A network's measured error, layer by layer, beside state evolution and the baselines."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_count, check_finite, check_number
from unrolled_vamp.core.errors import InputError, OutsideTheory
from unrolled_vamp.core.tensors import TensorLike, abs2, seeded, to_double, to_precision
from unrolled_vamp.networks.base import Network
from unrolled_vamp.networks.trace import diverged
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.priors.mixtures import GaussianMixture
from unrolled_vamp.theory.baselines import best_linear, dense_matrix, known_support
from unrolled_vamp.theory.evolution import state_evolution

_CHUNK_ENTRIES = 2**19
_MAX_DRAWN_ENTRIES = 2**28
_MAX_BASELINE_COLUMNS = 4096
_FOLDS = 5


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
    known_support_db: float | None
    best_linear_db: float | None
    diverged: int
    """How many final estimates are not finite or fit y worse than zero does."""


def decibels(ratio: Tensor) -> Tensor:
    """10 log₁₀, with an exact zero at −400 dB."""
    return 10 * ratio.double().clamp_min(1e-40).log10()


def nmse_db(estimate: Tensor, x: Tensor) -> float:
    """Σ‖x̂ − x‖² / Σ‖x‖² in dB.

    >>> round(nmse_db(torch.tensor([1.1]), torch.tensor([1.0])))
    -20
    """
    return float(decibels(abs2(to_double(estimate - x)).sum() / abs2(to_double(x)).sum()))


@torch.no_grad()
def evaluate(
    net: Network,
    signals: Prior | TensorLike,
    noise_variance: float | None = None,
    *,
    measurements: TensorLike | None = None,
    operator: Any = None,
    examples: TensorLike | None = None,
    count: int = 1000,
    seed: int = 0,
) -> Evaluation:
    """Measure each layer's error, and predict it where state evolution holds.

    Args:
        net: the network.
        signals: true signals, shaped (count, N), or a prior to draw ``count`` of them from.
        noise_variance: the true σ²; by default the one that the network assumes.
        measurements: the signals' own y, shaped (count, M); by default y = A x + w is simulated.
        operator: A, for a network that has none.
        examples: other signals, to fit the best linear estimator to. Without them it is
            cross-validated on ``signals``, if there are at least 2 N.

    >>> from unrolled_vamp import BernoulliGaussian, IIDGaussian
    >>> prior = BernoulliGaussian(density=0.1)
    >>> result = evaluate(VAMP(IIDGaussian(250, 500), prior, 2e-5), prior, count=20)
    >>> result.nmse_db[-1] < -40 < result.best_linear_db
    True
    """
    operator, generator = net.operator_for(operator), seeded(seed, "evaluation")
    noise = net.noise_variance if noise_variance is None else noise_variance
    noise = None if noise is None else check_number("noise_variance", noise, low=0)
    prior = signals if isinstance(signals, Prior) else None
    if prior is not None:
        count = check_count("count", count, high=_MAX_DRAWN_ENTRIES // operator.columns)
        dtype = torch.complex64 if operator.is_complex else torch.float32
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
    else:
        y = y + noise**0.5 * torch.randn(y.shape, generator=generator, dtype=y.dtype).to(y.device)

    errors, failures = _layer_errors(net, operator, x, y, noise)
    energies = abs2(to_double(x)).flatten(1).sum(1)
    has_baselines = noise is not None and x.ndim == 2 and x.shape[1] <= _MAX_BASELINE_COLUMNS
    return Evaluation(
        len(x),
        decibels(errors.sum(1) / energies.sum()).tolist(),
        decibels((errors / energies)[:, energies > 0].nanmedian(1).values).tolist(),
        *_prediction(net, prior, noise, operator),
        _known_support_db(operator, x, y, noise or 0.0) if has_baselines else None,
        _best_linear_db(operator, x, y, noise or 0.0, prior, examples) if has_baselines else None,
        failures,
    )


def _layer_errors(
    net: Network, operator: Operator, x: Tensor, y: Tensor, noise: float | None
) -> tuple[Tensor, int]:
    size = max(1, _CHUNK_ENTRIES // operator.columns)
    errors, failures = [], 0
    for x_chunk, y_chunk in zip(x.split(size), y.split(size), strict=True):
        measurement = net.measure(y_chunk, operator, noise if net.noise_variance is None else None)
        per_layer = []
        for state in net.states(measurement):
            per_layer.append(abs2(to_double(state.estimate - x_chunk)).flatten(1).sum(1))
        errors.append(torch.stack(per_layer))
        failures += int(diverged(state.estimate, measurement).sum())
    return torch.cat(errors, 1), failures


def _prediction(
    net: Network, prior: Prior | None, noise: float | None, operator: Operator
) -> tuple[list[float] | None, str | None]:
    if prior is None:
        return None, "State evolution needs the signals' distribution, and only examples are given."
    try:
        return decibels(state_evolution(net, prior, noise, operator).nmse).tolist(), None
    except OutsideTheory as error:
        return None, str(error)


def _known_support_db(operator: Operator, x: Tensor, y: Tensor, noise: float) -> float | None:
    if (x != 0).sum(1).double().mean() > min(operator.rows, operator.columns / 2):
        return None
    return nmse_db(known_support(dense_matrix(operator), y, noise, x), x)


def _best_linear_db(
    operator: Operator,
    x: Tensor,
    y: Tensor,
    noise: float,
    prior: Prior | None,
    examples: TensorLike | None,
) -> float | None:
    if prior is not None:
        mean, variance = (moment.reshape(1) for moment in prior.moments())
        gaussian = GaussianMixture(torch.ones_like(variance), mean, variance)
        return nmse_db(VAMP(operator, gaussian, noise, depth=1, final_lmmse=True)(y), x)
    matrix = dense_matrix(operator)
    if examples is not None:
        others = to_precision(check_finite("examples", examples), x).to(x.device)
        operator(others)  # Checks their length.
        return nmse_db(best_linear(matrix, y, noise, others.reshape(-1, operator.columns)), x)
    if len(x) < max(2 * operator.columns, _FOLDS):
        return None
    # Contiguous folds, since neighbouring signals may be overlapping windows.
    folds = x.tensor_split(_FOLDS)
    estimates = [
        best_linear(matrix, held_out, noise, torch.cat(folds[:index] + folds[index + 1 :]))
        for index, held_out in enumerate(y.tensor_split(_FOLDS))
    ]
    return nmse_db(torch.cat(estimates), x)
