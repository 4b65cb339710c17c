"""State evolution's check by simulation on a given matrix."""

import re

import pytest
import torch

import unrolled_vamp as uvamp
from benchmarks.refusals import NOISE, RANDOM, SPARSE, STRUCTURED, is_refused, transform_rows
from unrolled_vamp import theory
from unrolled_vamp.theory.evolution import verification
from unrolled_vamp.training.evolution import fit_state_evolution

PICKS = torch.eye(128)[:64]


@pytest.fixture
def runs(monkeypatch):
    """The matrix of each simulation that is run."""
    matrices, errors = [], verification._errors

    def recorded(net, matrix, *others, **options):
        matrices.append(matrix)
        return errors(net, matrix, *others, **options)

    monkeypatch.setattr(verification, "_errors", recorded)
    return matrices


@pytest.mark.parametrize("name", RANDOM)
@pytest.mark.filterwarnings("ignore:.*AMP")
def test_a_small_random_matrix_is_not_refused(name):
    assert not is_refused(*RANDOM[name](64, 0))


@pytest.mark.parametrize("name", ["correlated columns", "banded"])
def test_a_matrix_that_does_not_mix_is_refused(name):
    assert is_refused(*STRUCTURED[name](128, 0))


def test_the_message_gives_the_layer_both_figures_and_the_way_out():
    net = uvamp.VAMP(PICKS, uvamp.BernoulliGaussian(0.2), NOISE, depth=6)
    with pytest.raises(uvamp.OutsideTheory, match="evaluate") as caught:
        uvamp.state_evolution(net, net.denoiser)
    layer, predicted, found = re.findall(r"-?[\d.]*\d", str(caught.value))[:3]
    expected = uvamp.state_evolution(net, net.denoiser, matrix=uvamp.Haar(64, 128, None, [1] * 64))
    assert float(predicted) == pytest.approx(expected.nmse_db[int(layer) - 1].item(), abs=0.5)
    x = net.denoiser.sample((200, 128), 1)
    y = x @ PICKS.T + NOISE**0.5 * torch.randn(200, 64, generator=torch.manual_seed(0))
    errors = (net.trace(y).estimates[int(layer) - 1] - x).square().mean(1) / 0.2
    assert float(found) == pytest.approx(10 * errors.log10().mean().item(), abs=1)


def test_the_verdict_depends_on_the_signals():
    A = transform_rows(128, 0)
    net = uvamp.VAMP(A, uvamp.Gaussian(), 0.0, depth=1)
    white = uvamp.Gaussian().sample((32, 128), 0, torch.float64)
    assert uvamp.state_evolution(net, white).nmse.item() == pytest.approx(0.5, abs=0.02)
    with pytest.raises(uvamp.OutsideTheory, match="line up with the signals"):
        uvamp.state_evolution(net, white @ A.T.double() @ A.double())


def test_a_mask_is_predicted_where_the_prediction_is_true():
    net = uvamp.VAMP(uvamp.Mask(torch.arange(128) % 2 == 0), uvamp.Gaussian(), NOISE, depth=2)
    assert uvamp.state_evolution(net, uvamp.Gaussian()).nmse[-1].item() == pytest.approx(0.5, 0.01)


def test_equal_vectors_under_one_matrix_are_refused():
    operator = uvamp.MultipleVectors(uvamp.IIDGaussian(20, 100), vectors=4)
    net = uvamp.VAMP(operator, uvamp.JointlySparse(0.12), NOISE)
    x = uvamp.BernoulliGaussian(0.12).sample((16, 1, 100), 0).expand(-1, 4, -1)
    with pytest.raises(uvamp.OutsideTheory, match="does not mix"):
        uvamp.state_evolution(net, x)


def test_sorted_gains_on_a_scrambled_transform_make_a_filter_that_is_refused():
    operator = uvamp.Diagonal(torch.logspace(0, -2, 512)) @ uvamp.ScrambledDCT(512, 1.0)
    with pytest.raises(uvamp.OutsideTheory, match="does not mix"):
        uvamp.state_evolution(uvamp.VAMP(operator, SPARSE, NOISE, 3), SPARSE)


def test_shuffled_gains_on_a_scrambled_transform_matter_only_under_a_likelihood():
    order = torch.randperm(512, generator=torch.Generator().manual_seed(0))
    gains = torch.logspace(0, -2, 512)[order]
    operator = uvamp.Diagonal(gains) @ uvamp.ScrambledDCT(512, 1.0)
    assert uvamp.state_evolution(uvamp.VAMP(operator, SPARSE, NOISE, 3), SPARSE).nmse_db[-1] < -20
    net = uvamp.GeneralizedVAMP(operator, SPARSE, uvamp.Quantizer(2, 0.1), depth=4)
    with pytest.raises(uvamp.OutsideTheory, match="does not mix"):
        uvamp.state_evolution(net, SPARSE)


def test_a_band_is_refused_where_the_prediction_is():
    with pytest.raises(uvamp.OutsideTheory, match="does not mix"):
        theory.finite_size_band(uvamp.VAMP(PICKS, SPARSE, NOISE, 4), SPARSE, size=128)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("rows", [12, 40])
def test_a_random_rotation_keeps_the_singular_values(dtype, rows):
    ensemble, x = uvamp.Haar(rows, 24, 100), torch.zeros(1, 24, dtype=dtype)
    operator = verification.RandomRotation(ensemble.spectrum(), x, seed=0)
    A = operator.product(torch.eye(24, dtype=dtype)).T
    assert torch.allclose(torch.linalg.svdvals(A), ensemble.values)
    assert torch.allclose(operator.adjoint_product(torch.eye(rows, dtype=dtype)).T, A.mH)


def test_only_a_given_matrix_is_simulated_and_only_once(runs):
    ensemble = uvamp.IIDGaussian(100, 200)
    net = uvamp.VAMP(ensemble, SPARSE, NOISE, depth=2, learn=True)
    for matrix in (None, ensemble, ensemble.spectrum(), uvamp.ScrambledDCT(200, 0.5)):
        uvamp.state_evolution(net, SPARSE, matrix=matrix)
    assert not runs
    uvamp.state_evolution(net, SPARSE, matrix=ensemble.sample(1)).mse[-1].backward()
    assert any(weight.grad is not None and weight.grad.any() for weight in net.parameters())
    count = len(runs)
    uvamp.state_evolution(net, SPARSE, matrix=ensemble.sample(1))
    assert len(runs) == count > 0
    uvamp.state_evolution(net, SPARSE, matrix=ensemble.sample(2))
    assert len(runs) > count


def test_training_checks_its_matrix_once(runs):
    def train(A):
        net = uvamp.VAMP(A, SPARSE, NOISE, depth=3, learn=True)
        fit_state_evolution(net, SPARSE, NOISE, steps=5, progress=False)

    train(uvamp.IIDGaussian(64, 128).sample())
    assert sum(not matrix.isotropic for matrix in runs) == 1
    with pytest.raises(uvamp.OutsideTheory, match="does not mix"):
        train(PICKS)
