import numpy as np
import pytest
import torch
from scipy import stats

import unrolled_vamp as uvamp
from tests.problems import NOISE, SPARSE, draw, perturb
from unrolled_vamp import theory

IID = uvamp.IIDGaussian(100, 200)


def made_up(scatter, bias=0.0, sizes=(100, 1000, 10_000), trials=3000):
    """A study whose losses scatter about 5 + bias by the given draws over √N."""
    draws = scatter(np.random.default_rng(0), (len(sizes), trials, 1))
    losses = 5 + bias + draws / np.sqrt(sizes)[:, None, None]
    return theory.Concentration(sizes, torch.tensor([5.0]), torch.from_numpy(losses))


def test_the_fit_recovers_an_exact_tail():
    study = made_up(lambda random, shape: np.sqrt(random.exponential(1 / 3, shape)))
    for (value, error), expected in zip((study.slope, *study.constants), (-0.5, 1, 3), strict=True):
        assert abs(value - expected) < 3 * error < 0.15 * abs(expected)


def test_the_size_for_a_gaussian_deviation_has_its_closed_form():
    study = made_up(lambda random, shape: 2 * random.standard_normal(shape))
    expected = (2 * stats.norm.ppf(0.975) / 0.05) ** 2
    assert study.size_for(0.05).item() == pytest.approx(expected, rel=0.05)
    assert study.size_for(0.01, relative=True) == study.size_for(0.05)
    with pytest.raises(uvamp.InputError, match="at least 20000 runs"):
        study.size_for(0.05, probability=0.9999)


def test_no_size_is_promised_against_a_bias():
    study = made_up(lambda random, shape: random.standard_normal(shape), bias=0.1, trials=200)
    with pytest.raises(uvamp.OutsideTheory, match="no size can be promised"):
        study.size_for(0.05)


@pytest.mark.parametrize(
    "net",
    [
        uvamp.AMP(3 * IID.sample(), uvamp.SoftThreshold(), depth=2),
        perturb(uvamp.VAMP(IID, uvamp.Spline(), 1e-2, depth=2, learn=True)),
    ],
)
def test_deviations_fall_as_one_over_root_n(net):
    study = theory.concentration_study(
        net, SPARSE, 0.05, sizes=[256, 4096], trials=120, loss=lambda e, x: (e - x).abs()
    )
    assert (study.slope.value + 0.5).abs().max() < 0.1
    assert torch.allclose(study.losses[-1].mean(0), study.predicted, rtol=0.02)


def test_the_band_covers_runs_on_a_dense_matrix():
    A, x, y = draw(IID, count=2000)
    net = uvamp.VAMP(A, SPARSE, NOISE, depth=4)
    low, high, _ = theory.finite_size_band(net, SPARSE, size=200)
    errors = (net.trace(y).estimates - x).square().mean(-1).T
    covered = ((low <= errors) & (errors <= high)).double().mean(0)
    assert covered.min() > 0.92 and covered.max() < 0.98


def test_studies_that_cannot_run_say_why():
    net = uvamp.VAMP(IID, SPARSE, NOISE, depth=1)
    for options, reason in (({"sizes": [64, 64]}, "two different"), ({"trials": 2}, "trials")):
        with pytest.raises(uvamp.InputError, match=reason):
            theory.concentration_study(net, SPARSE, **options)
    with pytest.raises(uvamp.OutsideTheory, match="entry by entry"):
        theory.simulate(uvamp.VAMP(IID, torch.nn.Linear(200, 200), NOISE), SPARSE, size=64)
