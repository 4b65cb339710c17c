"""Priors whose parameters differ from entry to entry."""

import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp
from unrolled_vamp.evaluation.measured import nmse_db

SHARES, SIZES = np.array([0.1, 0.5, 0.9]), np.array([4.0, 1.0, 0.25])
FAMILIES = {
    "sparse": uvamp.BernoulliGaussian,
    "gaussian": uvamp.Gaussian,
    "discrete": lambda p, _: uvamp.Discrete([-1, 2], np.stack([p, 1 - p], -1)),
    "mixture": lambda p, v: uvamp.GaussianMixture([1, 2], [0, 1], np.stack([p, v], -1)),
}


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_each_entry_follows_the_scalar_prior_of_its_own_parameters(family, tmp_path):
    uvamp.save(uvamp.VAMP(None, family(SHARES, SIZES)), tmp_path / "net.safetensors")
    prior = uvamp.load(tmp_path / "net.safetensors").denoiser
    singles = [family(*pair) for pair in zip(SHARES, SIZES, strict=True)]
    r, t = torch.tensor([[0.5, -1.0, 2.0]]), torch.tensor([[0.3]])
    each = [single(uvamp.Message(r[:, [i]], t)) for i, single in enumerate(singles)]
    value, divergence = prior(uvamp.Message(r, t))
    torch.testing.assert_close(value, torch.cat([e.value for e in each], -1))
    torch.testing.assert_close(divergence, sum(e.divergence for e in each) / 3)
    powers = [float(single.power()) for single in singles]
    np.testing.assert_allclose(prior.sample((50_000, 3), 0).square().mean(0), powers, rtol=0.08)
    assert float(prior.power()) == pytest.approx(np.mean(powers))


def test_known_path_losses_help_and_are_predicted():
    losses = torch.logspace(0, -4, 400)
    prior, A = uvamp.BernoulliGaussian(0.3, losses), uvamp.IIDGaussian(200, 400)
    x, net = prior.sample((40, 400), 0), uvamp.VAMP(A, prior, 1e-4)
    y = net.operator(x) + 0.01 * torch.randn(40, 200, generator=torch.Generator().manual_seed(1))
    error = nmse_db(net(y), x)
    assert error == pytest.approx(float(uvamp.state_evolution(net, prior).nmse_db[-1]), abs=1)
    assert error < nmse_db(uvamp.reconstruct(net.operator, y).estimate, x) - 2
    result = uvamp.reconstruct(net.operator, y, prior=prior)
    assert float(result.noise_variance.mean()) == pytest.approx(1e-4, rel=0.25)
    assert (result.inclusion[x.abs() > 0.2] > 0.99).all()


def test_each_device_has_its_own_activity_and_path_loss():
    prior = uvamp.JointlySparse(SHARES, SIZES)
    x = prior.sample((20_000, 2, 3), 0)
    np.testing.assert_allclose(x.square().mean((0, 1)), SHARES * SIZES, rtol=0.08)
    message = uvamp.Message(x[:5] + 0.2, torch.full((1, 1, 1), 0.1), uvamp.Groups(2))
    single = uvamp.JointlySparse(SHARES[1], SIZES[1])
    torch.testing.assert_close(prior.activity(message)[:, 1], single.activity(message)[:, 1])


def test_bad_parameters_are_named():
    with pytest.raises(uvamp.InputError, match="density must be at most 1"):
        uvamp.BernoulliGaussian([0.5, 2.0])
    with pytest.raises(uvamp.InputError, match=r"\(2,\) and \(3,\)"):
        uvamp.BernoulliGaussian([0.5, 0.2], SIZES)
    with pytest.raises(uvamp.InputError, match=r"shape \(3,\), but x has \(4,\)"):
        uvamp.VAMP(torch.eye(4), uvamp.Gaussian(0, SIZES), 0.1)
