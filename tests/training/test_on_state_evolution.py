import pytest
import torch

import unrolled_vamp as uvamp
from tests.problems import NOISE, SPARSE
from unrolled_vamp import theory
from unrolled_vamp.training import SignalData, Stage, fit, fit_state_evolution


def test_a_wrong_prior_is_mended_with_no_product_and_a_simulation_agrees(tmp_path, monkeypatch):
    ensemble = uvamp.Haar(50, 100, condition_number=100)
    net = uvamp.VAMP(ensemble, uvamp.BernoulliGaussian(0.4, 0.3), NOISE, depth=3, learn=True)
    for product in ("analyze", "synthesize"):
        monkeypatch.setattr(uvamp.Dense, product, lambda *_: pytest.fail("a matrix product"))
    run = fit_state_evolution(net, SPARSE, NOISE, steps=50, folder=tmp_path, progress=False)
    bayes = uvamp.state_evolution(uvamp.VAMP(ensemble, SPARSE, NOISE, depth=3), SPARSE).nmse_db[-1]
    assert run.untrained_nmse_db[-1] > bayes + 2 and abs(run.nmse_db[-1] - bayes) < 0.2
    mse = theory.simulate(uvamp.load(run.path), SPARSE, size=2**15, trials=8)[:, -1].mean()
    assert 10 * (mse / 0.1).log10() == pytest.approx(run.nmse_db[-1], abs=0.3)


def test_amp_trains_for_a_billion_unknowns():
    net = uvamp.AMP(None, uvamp.SoftThreshold(3.0), depth=2, learn=True)
    run = fit_state_evolution(
        net, SPARSE, NOISE, uvamp.IIDGaussian(2**29, 2**30), steps=20, progress=False
    )
    assert run.nmse_db[-1] < run.untrained_nmse_db[-1] - 2


def test_the_loss_needs_a_prior():
    net = uvamp.VAMP(uvamp.IIDGaussian(4, 8), SPARSE, NOISE, depth=1, learn=True)
    data = SignalData(signals=torch.ones(50, 8), noise_variance=NOISE)
    with pytest.raises(uvamp.InputError, match="distribution"):
        fit(net, data, Stage(steps=1, loss="state-evolution"), progress=False)
