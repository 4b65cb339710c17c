"""``learn_prior`` on a user's own module."""

import pytest
import torch
from torch import nn

import unrolled_vamp as uvamp
from unrolled_vamp.evaluation.measured import nmse_db
from unrolled_vamp.theory.baselines import best_linear


@uvamp.register
class Gate(nn.Module):
    """Keeps the entries that stand out of the noise. Untrained, it halves them all."""

    def __init__(self, gives_variance):
        super().__init__()
        self.gives_variance, self.weights = gives_variance, nn.Parameter(torch.zeros(4))

    def forward(self, r, variance):
        slope, offset, level, spread = 10 * self.weights
        gate = (slope * (r**2 / variance).log1p() + offset).sigmoid()
        errors = variance * (level + spread * gate - 1).exp()
        return (gate * r, errors) if self.gives_variance else gate * r


@pytest.mark.parametrize("gives_variance", [False, True])
def test_a_module_is_trained_with_no_matrix(gives_variance, tmp_path):
    x = 500 + 100 * uvamp.BernoulliGaussian(0.1).sample((420, 2, 64), generator=0)
    module = Gate(gives_variance)
    prior = uvamp.learn_prior(x[20:], channels=True, model=module, steps=200, progress=False)
    assert not module.weights.any() and prior.recipe["choice"] == "Gate"
    uvamp.save(prior, tmp_path / "prior.safetensors")
    A, x = uvamp.IIDGaussian(80, 128).sample().float(), x[:20].flatten(1)
    y = x @ A.T + torch.randn(20, 80, generator=torch.Generator().manual_seed(1))
    result = uvamp.reconstruct(A, y, prior=uvamp.load(tmp_path / "prior.safetensors"))
    assert nmse_db(result.estimate - 500, x - 500) < -20  # A linear estimator gives -4 dB.
    assert 0.5 < result.noise_variance.median() < 2


def test_a_useless_module_stays_near_the_linear_estimator():
    x = torch.randn(220, 32, generator=torch.Generator().manual_seed(0)).cumsum(1)
    useless = nn.Conv1d(1, 1, 1)
    nn.init.constant_(useless.weight, 5.0)
    prior = uvamp.learn_prior(x[20:], model=useless, steps=1, progress=False)
    net = uvamp.VAMP(uvamp.IIDGaussian(16, 32), prior, 1e-4)
    y = net.operator(x[:20])
    wiener = best_linear(net.operator.matrix().float(), y, 1e-4, x[20:])
    assert nmse_db(net(y), x[:20]) < nmse_db(wiener, x[:20]) + 0.2


def test_a_module_for_channels_gets_error_bars_under_a_flat_matrix():
    generator = torch.Generator().manual_seed(0)
    x, A = (
        torch.randn(205, 2, 16, generator=generator).cumsum(-1),
        torch.randn(24, 32, generator=generator),
    )
    module = nn.Conv1d(2, 2, 3, padding=1)
    prior = uvamp.learn_prior(x[5:], model=module, channels=True, steps=1, progress=False)
    result = uvamp.reconstruct(A, x[:5].flatten(1) @ A.T, prior=prior)
    assert 0.3 < result.variance.sum() / (result.estimate - x[:5].flatten(1)).square().sum() < 5


def test_a_model_must_be_a_module():
    with pytest.raises(uvamp.InputError, match="model must be a plain"):
        uvamp.learn_prior(torch.randn(50, 8), model=torch.relu, progress=False)
