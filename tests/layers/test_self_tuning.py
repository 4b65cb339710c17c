import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp
from tests.problems import NOISE, SPARSE, draw, error_db
from tests.reference.self_tuning import self_tuning_vamp

A, X, Y = draw(uvamp.IIDGaussian(100, 200))
MIXTURE = uvamp.GaussianMixture([0.8, 0.1, 0.1], [0, 50, -50], [0, 900, 900])


@pytest.mark.parametrize("rows", [100, 260])
def test_every_layer_equals_the_numpy_reference(rows):
    matrix = uvamp.IIDGaussian(rows, 200).sample()
    matrix, _, y = draw(matrix / matrix.norm(dim=0))
    start = uvamp.BernoulliGaussian(min(rows, 200) / 800, variance=123.0)
    estimates = uvamp.VAMP(matrix, start, depth=12, self_tuning=True).trace(y).estimates
    for depth in (1, 2, 12):
        expected = self_tuning_vamp(matrix.numpy(), y.numpy(), depth)
        np.testing.assert_allclose(estimates[depth - 1], expected, atol=1e-10)


@pytest.mark.parametrize("start", [uvamp.BernoulliGaussian(0.3, 1e4), MIXTURE])
def test_from_a_wrong_start_it_reaches_matched_vamp(start):
    matched = error_db(uvamp.VAMP(A, SPARSE, NOISE, depth=30)(Y), X)
    tuned = error_db(uvamp.VAMP(A, start, depth=40, self_tuning=True)(Y), X)
    assert tuned.mean() < matched.mean() + 0.7


def test_atoms_keep_their_places_and_their_units():
    _, x, y = draw(A, prior=uvamp.Discrete([0, 5], [0.8, 0.2]))
    net = uvamp.VAMP(A, uvamp.Discrete([0, 5]), depth=30, self_tuning=True)
    assert torch.allclose(net(y), x, atol=1e-6)


@pytest.mark.parametrize("start", [SPARSE, MIXTURE])
def test_it_is_differentiable_and_saves(start, tmp_path):
    net = uvamp.VAMP(A, start, depth=4, self_tuning=True, learn=True)
    y = Y.clone().requires_grad_()
    (net(y) - X).square().sum().backward()
    gradients = [y.grad] + [p.grad for p in net.parameters() if p.requires_grad]
    assert all(gradient is not None and gradient.isfinite().all() for gradient in gradients)
    uvamp.save(net, tmp_path / "net.safetensors")
    assert torch.equal(uvamp.load(tmp_path / "net.safetensors")(Y), net(Y))


def test_it_runs_under_vmap_and_on_zeros():
    net = uvamp.VAMP(A, SPARSE, depth=5, self_tuning=True)
    assert torch.allclose(torch.vmap(net)(Y), net(Y))
    assert not net(0 * Y).any()


def test_what_it_cannot_do_is_refused():
    with pytest.raises(uvamp.InputError, match="SoftThreshold is not a prior"):
        uvamp.VAMP(A, uvamp.SoftThreshold(1.0), self_tuning=True)
