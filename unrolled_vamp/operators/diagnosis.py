"""Whether a given matrix has the independent entries that AMP assumes.

Each function returns None, or the reason why not. Passing proves nothing, but the usual departures
are caught.
"""

import math

import torch

from unrolled_vamp.core.messages import Groups
from unrolled_vamp.core.tensors import abs2, seeded
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.random.ensembles import Spectrum
from unrolled_vamp.operators.random.lazy import LazyEntries, LazyHaar

_PROBES = 32
_POWER_STEPS = 20
_TRIALS = 6
_TRIAL_STEPS = 25


def spectrum_mismatch(spectrum: Spectrum) -> str | None:
    """Why these singular values are not those of a matrix with independent entries."""
    squares, weights = spectrum.singular_values.square(), spectrum.weights
    squares = squares / (weights * squares).sum()
    fourth_moment = float((weights * squares.square()).sum())
    return _marchenko_pastur_mismatch(
        float(squares.max()), fourth_moment, spectrum.ratio, rank=len(squares)
    )


@torch.no_grad()
def iid_mismatch(operator: Operator) -> str | None:
    """Why this operator is not a matrix with independent zero-mean entries, found by probing."""
    if isinstance(operator, LazyEntries):
        return None
    if isinstance(operator, LazyHaar):
        return spectrum_mismatch(
            Spectrum.of(operator.singular_values.value, operator.rows, operator.columns)
        )
    ratio, rank = operator.rows / operator.columns, min(operator.rows, operator.columns)
    return _marchenko_pastur_mismatch(*_probe_spectrum(operator, _PROBES), ratio, rank)


@torch.no_grad()
def amp_warning(operator: Operator) -> str | None:
    """Why AMP is likely to diverge: an outlying singular value, or a short trial that did.

    >>> from unrolled_vamp import Dense, Haar
    >>> "VAMP" in amp_warning(Dense(Haar(100, 200, condition_number=10).sample()))
    True
    """
    # Every product with a lazy matrix costs memory for good, so those are never probed.
    if operator.batch_shape or isinstance(operator, LazyEntries):
        return None
    ratio, rank = operator.rows / operator.columns, min(operator.rows, operator.columns)
    if isinstance(operator, LazyHaar):
        squares = operator.singular_values.value.square()
        reason = _outlier(float(squares.max() / squares.sum()) * operator.columns, ratio, rank)
    else:
        reason = _outlier(_probe_spectrum(operator, 1)[0], ratio, rank)
        if reason is None and _amp_blows_up(operator):
            reason = "it did so on a trial with very sparse signals"
    return reason and (
        f"AMP is likely to diverge on this matrix: {reason}. Use VAMP, which takes any spectrum, "
        "or reconstruct(A, y)."
    )


def _amp_blows_up(operator: Operator) -> bool:
    """Whether soft-thresholded AMP mostly ends with ‖y − A x̂‖ > ‖y‖ on easy signals."""
    ratio, shape = operator.rows / operator.columns, (_TRIALS, *operator.input_shape)
    generator, mean = seeded(0, "trial"), Groups(len(operator.input_shape)).mean
    truth = torch.randn(shape, generator=generator, dtype=torch.float64)
    truth *= torch.rand(shape, generator=generator) < 0.1 * min(ratio, 1)
    y = operator.product(truth.to(operator.device))
    step = operator.columns / float(operator.energy(y))
    threshold = max(1.14, 1.2 * math.sqrt(max(0, -math.log(ratio))))  # near the best one
    x, z = torch.zeros_like(operator.adjoint_product(y)), y
    for _ in range(_TRIAL_STEPS):
        r = x + step * operator.adjoint_product(z)
        variance = operator.per_signal(step * operator.sum_measurements(abs2(z)) / operator.rows)
        kept = (1 - threshold * variance.sqrt() / r.abs()).clamp_min(0).nan_to_num(0)
        x, slope = kept * r, (kept > 0) * ((1 + kept) / 2 if r.is_complex() else 1.0)
        residual = y - operator.product(x)
        z = residual + z * (mean(slope) / ratio).reshape(-1, *(1,) * (y.ndim - 1))
    fits = operator.sum_measurements(abs2(residual)) <= operator.sum_measurements(abs2(y))
    return 2 * int(fits.sum()) < _TRIALS


def _probe_spectrum(operator: Operator, count: int) -> tuple[float, float]:
    """The largest s² and the mean of s⁴, with the mean of s² as the unit."""
    generator = seeded(0, "probe")
    probes = torch.randn(count, *operator.input_shape, generator=generator, dtype=torch.float64)
    probes = probes.to(operator.device)
    mean_square = float(operator.energy(probes)) / operator.columns
    images = operator.adjoint_product(operator.product(probes)) / mean_square
    fourth_moment = float(abs2(images).sum() / abs2(probes).sum())
    vector = images[0]
    for _ in range(_POWER_STEPS):
        vector = operator.adjoint_product(operator.product(vector / vector.norm())) / mean_square
    return float(vector.norm()), fourth_moment


def _outlier(largest: float, ratio: float, rank: int) -> str | None:
    edge = (1 + 1 / math.sqrt(ratio)) ** 2
    if largest > edge * (1.05 + 4 * rank ** (-2 / 3)):
        return (
            f"its largest singular value is {math.sqrt(largest / edge):.2g} times what "
            "independent zero-mean entries give"
        )
    return None


def _marchenko_pastur_mismatch(
    largest: float, fourth_moment: float, ratio: float, rank: int
) -> str | None:
    if reason := _outlier(largest, ratio, rank):
        return reason
    if abs(fourth_moment / (1 + 1 / ratio) - 1) > 0.05 + 1 / math.sqrt(rank):
        return "its singular values are not spread as those of independent entries are"
    return None
