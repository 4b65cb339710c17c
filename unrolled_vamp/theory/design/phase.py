"""Where ℓ₁ recovery works, and the soft threshold to use (Donoho, Maleki and Montanari 2009)."""

import math
from collections.abc import Callable
from typing import NamedTuple

from scipy.optimize import brentq

from unrolled_vamp.core.checks import check_positive

_LARGEST_THRESHOLD = 38.0  # Just above this, Φ(−a) underflows in float64.


class PhaseTransition(NamedTuple):
    """A point of the phase boundary."""

    sparsity: float
    """The most non-zeros per measurement, k/M, that ℓ₁ minimization recovers."""
    threshold: float
    """The soft threshold, in noise deviations, with which AMP reaches that boundary."""


def phase_transition(ratio: float) -> PhaseTransition:
    """The boundary of noiseless ℓ₁ recovery for real signals at ``ratio`` δ = M/N.

    ρ(δ) = max over a of (1 − 2h/δ) / (1 + a² − 2h), with h = (1 + a²) Φ(−a) − a ϕ(a).

    >>> [round(value, 4) for value in phase_transition(0.5)]
    [0.3857, 0.8769]
    """
    ratio = check_positive("ratio", ratio, high=1)
    # At the maximum δ = 2ϕ/(a + 2(ϕ − aΦ)) and ρ = 1 − aΦ/ϕ, with Φ = Φ(−a). Solving the
    # first equation for a is more accurate than maximizing.
    a = _threshold_where(lambda a: 2 * _density(a) / (a + 2 * _excess(a)), ratio)
    return PhaseTransition(_excess(a) / _density(a), a)


def minimax_threshold(density: float) -> float:
    """The soft threshold, in noise deviations, of least worst-case risk at this ``density`` ε.

    It minimizes ε (1 + a²) + 2 (1 − ε) h(a), the risk of the least favourable real signal.

    >>> round(minimax_threshold(0.1), 4)
    1.1402
    """
    density = check_positive("density", density, high=1)
    return _threshold_where(lambda a: 2 * _excess(a) / (a + 2 * _excess(a)), density)


def _threshold_where(falling: Callable[[float], float], value: float) -> float:
    """The a at which a decreasing function takes this value."""
    return float(
        brentq(lambda a: falling(a) - max(value, 1e-300), 0.0, _LARGEST_THRESHOLD, xtol=1e-14)
    )


def _density(a: float) -> float:
    """The standard normal density ϕ(a)."""
    return math.exp(-a * a / 2) / math.sqrt(2 * math.pi)


def _excess(a: float) -> float:
    """E[(Z − a)₊] = ϕ(a) − a Φ(−a)."""
    return _density(a) - a * math.erfc(a / math.sqrt(2)) / 2
