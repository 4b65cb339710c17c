import math

import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp
from tests.problems import SPARSE
from unrolled_vamp import BernoulliGaussian, Haar, IIDGaussian
from unrolled_vamp.theory import bayes_optimal
from unrolled_vamp.theory.design.regions import regions


@pytest.mark.parametrize(
    ("density", "rows", "noise", "reached_db", "optimal_db", "nats"),
    [
        (0.1, 500, 2e-5, -45.60, -45.60, 0.8511),
        (0.4, 500, 1e-8, -4.85, -72.91, 4.2355),
        (0.4, 430, 1e-8, -3.45, -3.45, 3.8780),
    ],
)
def test_known_limits(density, rows, noise, reached_db, optimal_db, nats):
    limit = bayes_optimal(BernoulliGaussian(density), IIDGaussian(rows, 1000), noise)
    found = [10 * math.log10(error / density) for error in (limit.reached_mse, limit.mse)]
    assert found == pytest.approx([reached_db, optimal_db], abs=0.01)
    assert limit.mutual_information == pytest.approx(nats, abs=1e-4)


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("rows", [100, 300])
def test_a_gaussian_prior_has_the_closed_form(rows, is_complex):
    A = Haar(rows, 200, 100, is_complex=is_complex).sample()
    precision = torch.eye(200) + 3 * A.mH @ A / 0.01
    limit = bayes_optimal(uvamp.Gaussian(1.0, 3.0), A, 0.01)
    mse = 3 * float(precision.inverse().trace().real) / 200
    nats = float(precision.slogdet()[1]) / (200 if is_complex else 400)
    assert list(limit) == pytest.approx([mse, mse, nats], rel=1e-3)


@pytest.mark.parametrize(
    ("prior", "matrix"),
    [
        (uvamp.GaussianMixture([0.7, 0.2, 0.1], [0, 2, -1], [0, 0.1, 1]), Haar(400, 1000, 30)),
        (uvamp.QAM(4), IIDGaussian(500, 1000, is_complex=True)),
    ],
)
def test_vamp_ends_at_the_reached_error(prior, matrix):
    ended = uvamp.state_evolution(uvamp.VAMP(None, prior, 0.2, 25), prior, matrix=matrix).mse[-1]
    assert bayes_optimal(prior, matrix, 0.2).reached_mse == pytest.approx(float(ended), rel=5e-3)


def test_bits_are_found_in_full_long_before_vamp_finds_them():
    """Without noise, message passing needs N/M below 2.0855 (Jeon, Ghods, Maleki, Studer 2015)."""
    bits = uvamp.Discrete([-1, 1])
    hard, easy = (bayes_optimal(bits, IIDGaussian(rows, 1000), 0) for rows in (477, 482))
    assert hard.mse == easy.reached_mse == 0 and hard.reached_mse > 0.2
    assert hard.mutual_information == pytest.approx(math.log(2), abs=1e-4)


@pytest.mark.parametrize("kind", [IIDGaussian, lambda rows, columns: Haar(rows, columns, 10)])
def test_the_regions_end_where_the_limits_cross_the_target(kind):
    found = regions(SPARSE, kind(500, 1000), 1e-6, -25)
    assert np.all(np.array(found.possible) <= found.easy)
    index = found.densities.index(0.3)
    for error, ratio in (("reached_mse", found.easy[index]), ("mse", found.possible[index])):
        fewer, more = (
            getattr(bayes_optimal(BernoulliGaussian(0.3), kind(round(rows), 1000), 1e-6), error)
            for rows in (990 * ratio, 1010 * ratio)
        )
        assert more < 0.3 * 10**-2.5 < fewer


def test_what_has_no_known_limit_is_refused():
    A = IIDGaussian(100, 200).sample()
    with pytest.raises(uvamp.OutsideTheory, match="independent entries"):
        bayes_optimal(uvamp.JointlySparse(), A, 0.1)
    with pytest.raises(uvamp.OutsideTheory, match="does not mix"):
        bayes_optimal(SPARSE, torch.eye(200)[:100], 0.1)
    with pytest.raises(uvamp.InputError, match="must be a Prior"):
        bayes_optimal(uvamp.SoftThreshold(), A, 0.1)
    with pytest.raises(uvamp.InputError, match="noise_variance"):
        bayes_optimal(SPARSE, A, -1)
