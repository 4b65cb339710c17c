"""Muon, against a singular value decomposition and against Adam."""

import numpy as np
import pytest
import torch

from unrolled_vamp.training.muon import Muon


@pytest.mark.parametrize("shape", [(16, 16, 3, 3), (48, 16, 2, 2)])
def test_a_kernel_steps_along_its_gradients_singular_vectors_whatever_their_values(shape):
    rng = np.random.default_rng(0)
    left, _, right = np.linalg.svd(rng.normal(size=(shape[0], np.prod(shape[1:]))), False)
    gradient = (left * np.geomspace(1, 30, len(left))) @ right
    kernel = torch.zeros(shape, requires_grad=True)
    kernel.grad = torch.tensor(gradient).float().reshape(shape)
    Muon([kernel], lr=1).step()
    step = -kernel.detach().flatten(1).numpy() / (0.2 * right.shape[1] ** 0.5)
    assert abs(left.T @ step @ right.T - np.eye(len(left))).max() < 0.35


def test_other_weights_follow_adam_and_a_saved_state_goes_on_alike():
    torch.manual_seed(0)
    gradients = [(torch.randn(16, 16, 3, 3), torch.randn(5)) for _ in range(4)]

    def train(kind, reloads):
        weights = [torch.ones_like(each, requires_grad=True) for each in gradients[0]]
        optimizer = kind(weights, lr=0.1)
        for step in gradients:
            for weight, gradient in zip(weights, step, strict=True):
                weight.grad = gradient.clone()
            optimizer.step()
            if reloads:
                state, optimizer = optimizer.state_dict(), kind(weights, lr=0.1)
                optimizer.load_state_dict(state)
        return weights

    muon, resumed, adam = train(Muon, False), train(Muon, True), train(torch.optim.Adam, False)
    torch.testing.assert_close(muon, resumed)
    torch.testing.assert_close(muon[1], adam[1])
    assert not torch.allclose(muon[0], adam[0], atol=0.05)
