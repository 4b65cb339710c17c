import numpy as np
import pytest
from scipy.stats import norm

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.theory import minimax_threshold, phase_transition

THRESHOLDS = np.linspace(0, 6, 60_001)
TAIL_RISK = (1 + THRESHOLDS**2) * norm.cdf(-THRESHOLDS) - THRESHOLDS * norm.pdf(THRESHOLDS)


@pytest.mark.parametrize(
    ("ratio", "sparsity", "threshold"),
    [(0.1, 0.1894, 1.7357), (0.25, 0.2674, 1.2922), (0.5, 0.3857, 0.8769), (0.75, 0.5337, 0.5488)],
)
def test_phase_transition_matches_the_known_table(ratio, sparsity, threshold):
    assert phase_transition(ratio) == pytest.approx((sparsity, threshold), abs=1e-4)


@pytest.mark.parametrize("ratio", [1e-4, 0.02, 0.4, 0.95])
def test_phase_transition_is_the_maximum_over_thresholds(ratio):
    sparsity = (1 - 2 * TAIL_RISK[1:] / ratio) / (1 + THRESHOLDS[1:] ** 2 - 2 * TAIL_RISK[1:])
    best = sparsity.max(), THRESHOLDS[1:][sparsity.argmax()]
    assert phase_transition(ratio) == pytest.approx(best, abs=1e-4)


@pytest.mark.parametrize("density", [1e-4, 0.1, 0.9])
def test_minimax_threshold_minimizes_the_worst_risk(density):
    risk = density * (1 + THRESHOLDS**2) + 2 * (1 - density) * TAIL_RISK
    assert minimax_threshold(density) == pytest.approx(THRESHOLDS[risk.argmin()], abs=1e-4)


def test_the_ends_of_the_range():
    assert phase_transition(1.0) == pytest.approx((1, 0))
    assert minimax_threshold(1.0) == 0
    assert 0 < phase_transition(1e-300).sparsity < 1e-3


@pytest.mark.parametrize("value", [0, -0.1, 1.5, float("nan")])
def test_values_out_of_range_are_named(value):
    with pytest.raises(InputError, match="ratio"):
        phase_transition(value)
    with pytest.raises(InputError, match="density"):
        minimax_threshold(value)
