"""`fit` on modules that are not networks."""

import pytest
import torch
from torch import nn

import unrolled_vamp as uvamp
from unrolled_vamp.core.messages import Message
from unrolled_vamp.training import Loss, PairData, SignalData, Stage, fit


def signals(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, y):
        return self.gain * y


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_module_learns_the_wiener_gain(dtype):
    data, module = SignalData(signals=signals(300, 4, 8), noise_variance=3.0), Gain().to(dtype)
    run = fit(module, data, Stage(steps=80, learning_rate=0.05), progress=False)
    assert run.network is module
    assert module.gain.item() == pytest.approx(1 / (1 + 3), abs=0.02)


def test_a_module_learns_from_pairs_in_files(tmp_path):
    x = signals(50, 6)
    torch.save(x, tmp_path / "x.pt")
    data, module = PairData(signals=tmp_path / "x.pt", measurements=2 * x), Gain()
    fit(module, data, Stage(steps=80, learning_rate=0.05), progress=False)
    assert module.gain.item() == pytest.approx(0.5, abs=0.01)


class DenoisingError(Loss):
    def __call__(self, network, batch, data):
        noisy = Message(batch.y, torch.tensor([batch.noise_variance]))
        return (network.denoise(noisy) - batch.x).square().mean()

    def errors(self, network, batch, data):
        return self(network, batch, data).reshape(1)


def test_a_denoiser_trains_on_its_own_loss_and_is_saved(tmp_path):
    x = uvamp.BernoulliGaussian(0.1).sample((200, 30), generator=0)
    prior = uvamp.BernoulliGaussian(0.9).requires_grad_()
    stage = Stage(steps=20, learning_rate=0.3, loss=DenoisingError())
    data = SignalData(signals=x, noise_variance=0.1)
    run = fit(prior, data, stage, folder=tmp_path, progress=False)
    assert run.nmse_db[0] < run.untrained_nmse_db[0] - 2
    torch.testing.assert_close(uvamp.load(run.path).state_dict(), prior.state_dict())


def test_a_module_that_cannot_be_saved_is_refused_before_it_trains(tmp_path):
    data = SignalData(signals=signals(20, 4), noise_variance=1.0)
    with pytest.raises(uvamp.InputError, match="Gain"):
        fit(Gain(), data, folder=tmp_path / "run")
    assert not list(tmp_path.iterdir())
