"""Whether a matrix has the spectrum of one with independent entries, as AMP assumes.

The tests compare its singular values with the Marchenko-Pastur law. Each returns None, or the
reason why the matrix fails. Passing proves nothing, but the usual departures are caught.
"""

import math

import torch

from unrolled_vamp.core.tensors import abs2, seeded
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.random.ensembles import Spectrum
from unrolled_vamp.operators.random.lazy import LazyEntries, LazyHaar

# The number of random vectors that estimate the mean of s⁴, and the number of steps of the power
# iteration that estimates the largest s². Both were chosen by experiment.
_PROBES = 32
_POWER_STEPS = 20


def spectrum_mismatch(spectrum: Spectrum) -> str | None:
    """Why these singular values are not those of a matrix with independent entries."""
    return _mismatch(*_moments(spectrum), spectrum.ratio, len(spectrum.singular_values))


def iid_mismatch(operator: Operator, outliers_only: bool = False) -> str | None:
    """Why this operator is not a matrix with independent zero-mean entries.

    With ``outliers_only``, only its largest singular value is tested, which takes fewer products.
    """
    # A lazy matrix remembers every product, so it is never probed.
    if isinstance(operator, LazyEntries):
        return None
    if isinstance(operator, LazyHaar):
        largest, fourth_moment = _moments(operator.singular_spectrum())
    else:
        largest, fourth_moment = _probed_moments(operator, 1 if outliers_only else _PROBES)
    ratio, rank = operator.rows / operator.columns, min(operator.rows, operator.columns)
    return _mismatch(largest, None if outliers_only else fourth_moment, ratio, rank)


def _moments(spectrum: Spectrum) -> tuple[float, float]:
    """The largest s² and the mean of s⁴, with s scaled so that the mean of s² is 1."""
    squares, weights = spectrum.singular_values.square(), spectrum.weights
    squares = squares / (weights * squares).sum()
    return float(squares.max()), float((weights * squares.square()).sum())


@torch.no_grad()
def _probed_moments(operator: Operator, count: int) -> tuple[float, float]:
    """An estimate of :func:`_moments` from products with ``count`` random vectors."""
    generator = seeded(0, "probe")
    probes = torch.randn(count, *operator.input_shape, generator=generator, dtype=torch.float64)
    probes = probes.to(operator.device)
    mean_square = float(operator.energy(probes)) / operator.columns
    images = operator.adjoint_product(operator.product(probes)) / mean_square
    vector = images[0]
    for _ in range(_POWER_STEPS):
        vector = operator.adjoint_product(operator.product(vector / vector.norm())) / mean_square
    return float(vector.norm()), float(abs2(images).sum() / abs2(probes).sum())


def _mismatch(largest: float, fourth_moment: float | None, ratio: float, rank: int) -> str | None:
    """Compare with the Marchenko-Pastur law, allowing 5% plus the fluctuations at a finite size."""
    edge = (1 + 1 / math.sqrt(ratio)) ** 2
    if largest > edge * (1.05 + 4 * rank ** (-2 / 3)):  # the scaling of the Tracy-Widom law
        return (
            f"its largest singular value is {math.sqrt(largest / edge):.2g} times what "
            "independent zero-mean entries give"
        )
    if fourth_moment and abs(fourth_moment / (1 + 1 / ratio) - 1) > 0.05 + 1 / math.sqrt(rank):
        return "its singular values are not spread as those of independent entries are"
    return None
