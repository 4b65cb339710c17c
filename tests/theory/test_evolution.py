import math

import pytest
import torch
from scipy import integrate, stats

import unrolled_vamp as uvamp
from tests.problems import NOISE, SPARSE, draw, perturb


@pytest.mark.parametrize(
    ("ensemble", "expected"),
    [
        (uvamp.IIDGaussian(250, 500), 2.753530e-6),
        (uvamp.RowOrthogonal(250, 500), 2.446853e-6),
        (uvamp.Haar(250, 500, condition_number=100), 6.5468e-6),
    ],
)
def test_fixed_points_are_tree_amps(ensemble, expected):
    net = uvamp.VAMP(None, SPARSE, NOISE, depth=50)
    mse = uvamp.state_evolution(net, SPARSE, matrix=ensemble).mse[-1]
    assert float(mse) == pytest.approx(expected, rel=1e-5)


def test_amp_reaches_the_same_fixed_point():
    net = uvamp.AMP(None, SPARSE, depth=40)
    mse = uvamp.state_evolution(net, SPARSE, NOISE, uvamp.IIDGaussian(250, 500)).mse[-1]
    assert float(mse) == pytest.approx(2.753530e-6, rel=1e-5)


def scalar_mse(denoiser, prior, variance, **options):
    net = uvamp.VAMP(None, denoiser, NOISE, depth=1)
    matrix, start = uvamp.RowOrthogonal(1, 2), (variance, variance)
    return uvamp.state_evolution(net, prior, matrix=matrix, start=start, **options).mse.item()


@pytest.mark.parametrize(
    ("variance", "expected"), [(1e-1, 2.067244e-2), (1e-3, 1.329778e-4), (1e-5, 1.054406e-6)]
)
def test_scalar_mmse_is_tree_amps(variance, expected):
    assert scalar_mse(SPARSE, SPARSE, variance) == pytest.approx(expected, rel=1e-5)


def test_soft_threshold_risk_has_its_closed_form():
    a, silent = 1.3, uvamp.GaussianMixture([1 - 1e-15, 1e-15], [0, 0], [0, 1])
    expected = 2 * ((1 + a**2) * stats.norm.cdf(-a) - a * stats.norm.pdf(a))
    assert scalar_mse(uvamp.SoftThreshold(a), silent, 1.0) == pytest.approx(expected, rel=1e-9)


def test_qpsk_is_two_bpsk_channels():
    t = 0.3

    def integrand(z):
        return (1 - math.tanh(1 / t + z / math.sqrt(t))) * stats.norm.pdf(z)

    expected = integrate.quad(integrand, -12, 12)[0]
    bpsk = uvamp.Discrete([-1, 1])
    qpsk = uvamp.Discrete([complex(a, b) / math.sqrt(2) for a in (-1, 1) for b in (-1, 1)])
    assert scalar_mse(bpsk, bpsk, t) == pytest.approx(expected, rel=1e-7)
    assert scalar_mse(qpsk, qpsk, t) == pytest.approx(expected, rel=1e-3)


MIXTURE = uvamp.GaussianMixture([0.8, 0.2], [0.0, 1.0], [0.0, 0.5])
NETWORKS = {
    "amp": lambda A: uvamp.AMP(3 * A, uvamp.SoftThreshold(), depth=6),
    "wrong prior": lambda A: uvamp.VAMP(A, uvamp.BernoulliGaussian(0.3, 0.3), 1e-2, depth=6),
    "moved weights": lambda A: perturb(uvamp.VAMP(A, uvamp.Spline(), 1e-2, 6, learn=True)),
    "final stage": lambda A: uvamp.VAMP(A, MIXTURE, 1e-3, depth=3, final_lmmse=True),
}


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("name", NETWORKS)
@torch.no_grad()
def test_simulation_follows_the_prediction(name, is_complex):
    net = NETWORKS[name](uvamp.IIDGaussian(500, 1000, is_complex=is_complex).sample())
    _, x, y = draw(net.operator.matrix(), 101, 1e-3)
    measured = (net.trace(y).estimates - x).abs().square().mean(-1).median(-1).values
    predicted = uvamp.state_evolution(net, SPARSE, 1e-3).mse
    assert (10 * (measured / predicted).log10()).abs().max() < 0.5


@pytest.mark.parametrize("denoiser", [SPARSE, uvamp.SoftThreshold(), uvamp.PiecewiseLinear()])
def test_gradient_matches_differences(denoiser):
    net = uvamp.VAMP(uvamp.Haar(20, 40, 10), denoiser, 1e-2, depth=3, learn=True).double()

    def loss():
        return uvamp.state_evolution(net, SPARSE, 1e-3).mse[-1].log()

    before = loss()
    before.backward()
    weights = [weight.clone() for weight in net.parameters()]
    perturb(net, 1e-7)
    pairs = zip(net.parameters(), weights, strict=True)
    expected = sum((new.grad * (new - old)).sum() for new, old in pairs)
    assert (loss() - before).item() == pytest.approx(expected.item(), rel=1e-4)


def test_zero_noise_stays_finite():
    net = uvamp.VAMP(None, SPARSE, 0.0, depth=40)
    nmse_db = uvamp.state_evolution(net, SPARSE, matrix=uvamp.IIDGaussian(250, 500)).nmse_db
    assert nmse_db.isfinite().all() and nmse_db[-1] < -200


A = uvamp.IIDGaussian(100, 200).sample()


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: perturb(uvamp.AMP(A, SPARSE, learn="matrices")), "learned matrices"),
        (lambda: perturb(uvamp.VAMP(A, SPARSE, NOISE, learn="matrices")), "learned matrices"),
        (lambda: uvamp.VAMP(A, SPARSE, NOISE, divergence_bounds=(0.4, 0.5)), "bounds"),
        (
            lambda: uvamp.VAMP(A * torch.logspace(0, 1, 200), SPARSE, NOISE, balance=False),
            "columns",
        ),
        (lambda: uvamp.VAMP(A + A.roll(1, 1) + A.roll(2, 1), SPARSE, NOISE), "correlated"),
        (lambda: uvamp.VAMP(torch.eye(200)[:100], SPARSE, NOISE), "columns"),
        (lambda: uvamp.AMP(uvamp.Haar(100, 200, 100), SPARSE), "singular value"),
        (lambda: uvamp.AMP(uvamp.RowOrthogonal(100, 200), SPARSE), "singular values"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*AMP")
def test_outside_the_theory_says_why(make, reason):
    with pytest.raises(uvamp.OutsideTheory, match=reason):
        uvamp.state_evolution(make(), SPARSE, NOISE)


@pytest.mark.parametrize("shape", [(8, 16), (30, 50), (20, 400), (200, 200), (300, 100)])
@pytest.mark.parametrize("seed", range(3))
def test_random_matrices_are_never_refused(shape, seed):
    for net in (
        uvamp.AMP(uvamp.IIDGaussian(*shape, seed=seed), SPARSE, depth=1),
        uvamp.VAMP(uvamp.IIDGaussian(*shape, seed=seed).sample().sign(), SPARSE, NOISE, depth=1),
        uvamp.VAMP(uvamp.Haar(*shape, 1000, seed=seed), SPARSE, NOISE, depth=1),
    ):
        assert uvamp.state_evolution(net, SPARSE, NOISE).nmse.item() < 1
