"""Logistic, Poisson and Magnitude, far from where a fixed set of nodes would look."""

import mpmath as mp
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import unrolled_vamp as uvamp
from tests.reference.tilted import tilted_moments

LIKELIHOODS = {
    "logistic": uvamp.Logistic(),
    "log": uvamp.Poisson(),
    "identity": uvamp.Poisson("identity"),
    "magnitude": uvamp.Magnitude(),
}
LOGS = {
    "logistic": lambda y, z: -mp.log1p(mp.exp(z if y == 0 else -z)),
    "log": lambda y, z: y * z - (mp.exp(z) if z < 1e3 else mp.exp(1e3) * z),
    "identity": lambda y, z: y * mp.log(z) - z if z > 0 else 1e200 * y * (z - 1),
}


def correct(name, y, p, v, dtype):
    y, p, v = (torch.tensor([value], dtype=dtype) for value in (y, p, v))
    return LIKELIHOODS[name].correct(y, uvamp.Message(p, v), 0 * v)


@pytest.mark.parametrize(
    ("name", "y", "p", "v"),
    [
        ("logistic", 1, 0.5, 2**-40),
        ("logistic", 0, 100, 30),
        ("logistic", 1, -200, 2**13),
        ("logistic", 1, -(2**30), 2**34),
        ("log", 0, -200, 2**13),
        ("log", 0, 20, 2**34),
        ("log", 0, 50, 2**-7),
        ("log", 1, 0, 2**20),
        ("log", 6, 0.5, 2**-40),
        ("log", 10**7, -5, 1),
        ("log", 10**7, 16, 2**-26),
        ("identity", 0, 50, 2**13),
        ("identity", 0, -2, 1),
        ("identity", 1, -100, 1),
        ("identity", 5, 3, 2**-40),
        ("identity", 10**7, 0, 2**50),
    ],
)
def test_moments_equal_adaptive_quadrature(name, y, p, v):
    expected = tilted_moments(lambda z: LOGS[name](y, z), p, v, knees=(-40, -8, 0, 8, 40))
    for dtype in (torch.float32, torch.float64):
        found = [float(field) for field in correct(name, y, p, v, dtype)]
        assert found == pytest.approx(expected, rel=1e-5, abs=1e-20)


@pytest.mark.parametrize("v", [2.0**-60, 2.0**-16, 2.0**-13, 1.0, 2.0**40])
def test_complex_magnitudes_keep_their_digits(v):
    with mp.workdps(60):
        cosine = mp.besseli(1, 2 * mp.mpf(1.25) / v) / mp.besseli(0, 2 * mp.mpf(1.25) / v)
        share = 1.25**2 * (1 - cosine**2) / v
        expected = [1j * float(1.25 * cosine - 1), float(share), float(1 - share)]
    belief = uvamp.Message(torch.tensor([1j]), torch.tensor([v]))
    found = uvamp.Magnitude().correct(torch.tensor([1.25]), belief, torch.zeros(1))
    assert [field.item() for field in found] == pytest.approx(expected, rel=1e-6, abs=0)


@given(
    st.sampled_from(list(LIKELIHOODS)),
    st.sampled_from([0, 1, 7, 10**6]),
    st.floats(-1e3, 1e3, width=32),
    st.floats(-12, 12),
)
def test_moments_and_their_gradients_are_finite(name, y, p, log_v):
    p, v = (torch.tensor([value], requires_grad=True) for value in (p, 10**log_v))
    result = LIKELIHOODS[name].correct(torch.tensor([y]).float(), uvamp.Message(p, v), 0 * v)
    assert result.divergence >= 0 and (name == "magnitude" or result.complement > -1e-6)
    assert torch.cat([*result, *torch.autograd.grad(sum(result), (p, v))]).isfinite().all()


@pytest.mark.parametrize("name", LIKELIHOODS)
@pytest.mark.parametrize("y", [0, 1])
def test_the_slope_of_the_mean_is_the_divergence(name, y):
    p = torch.linspace(-3, 3, 5001, dtype=torch.float64, requires_grad=True)
    belief = uvamp.Message(p, p.new_tensor([0.7]))
    result = LIKELIHOODS[name].correct(torch.full_like(p, y), belief, p.new_tensor([0.1]))
    (slope,) = torch.autograd.grad(result.step.sum(), p)
    torch.testing.assert_close(-slope, result.complement, atol=1e-4, rtol=0)
