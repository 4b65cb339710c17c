import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp
from tests.reference.wireless import llrs

ALL = [uvamp.QAM(4), uvamp.QAM(16), uvamp.QAM(64), uvamp.QAM(256), *map(uvamp.PSK, (2, 4, 8, 16))]


@pytest.mark.parametrize("points", ALL)
def test_unit_energy_and_gray_labels(points):
    assert float(points.power()) == pytest.approx(1)
    neighbours = ((points.points[:, None] - points.points).abs() - points.spacing).abs() < 1e-5
    flips = (points.labels[:, None] != points.labels).sum(-1)
    assert neighbours.any(1).all() and (flips[neighbours] == 1).all()
    assert torch.equal(points.demodulate(points.modulate(points.labels)), points.labels)


def test_64_qam_is_the_one_of_5g():
    s = 1 - 2 * uvamp.QAM(64).labels.T
    expected = s[0] * (4 - s[2] * (2 - s[4])) + 1j * s[1] * (4 - s[3] * (2 - s[5]))
    torch.testing.assert_close(uvamp.QAM(64).points, expected / 42**0.5)


@pytest.mark.parametrize("points", ALL)
def test_posterior_and_llrs_equal_the_sum_over_all_points(points):
    r = torch.randn(5, dtype=torch.complex128, generator=torch.Generator().manual_seed(0))
    message = uvamp.Message(r, torch.logspace(-3, 1, 5, dtype=torch.float64))
    values = points.components().means
    for mine, plain in zip(
        *(p.posterior(message) for p in (points, uvamp.Discrete(values))), strict=True
    ):
        torch.testing.assert_close(mine, plain)
    scores = -(r[:, None] - values).abs().square() / message.variance[:, None]
    unknown = [0] * points.bits_per_symbol
    expected = [llrs(row, points.labels.numpy(), unknown) for row in scores.numpy()]
    np.testing.assert_allclose(points.llr(message), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: uvamp.QAM(8), "Use PSK"),
        (lambda: uvamp.PSK(6), "power of 2"),
        (lambda: uvamp.Constellation([1, 1]), "differ"),
        (lambda: uvamp.QAM(16).modulate([0, 1, 1]), "last axis"),
        (lambda: uvamp.QAM(4).modulate([-1, 1]), "0 or 1"),
        (lambda: uvamp.Rayleigh(4, 4, 1.5), "correlation"),
    ],
)
def test_bad_arguments(make, words):
    with pytest.raises(uvamp.InputError, match=words):
        make()


def test_channels_have_the_stated_correlation():
    H = uvamp.Rayleigh(3, 4, correlation=(0.5, 0.8)).batch(20_000, seed=0).flatten(1)
    ends = [
        rho ** (torch.arange(n)[:, None] - torch.arange(n)).abs() for n, rho in [(3, 0.5), (4, 0.8)]
    ]
    assert (3 * H.mH @ H / len(H) - torch.kron(*ends)).abs().max() < 0.03
