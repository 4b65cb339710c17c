"""Faults that users of other packages have reported, beyond those in networks/test_calls.py."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp
from tests.problems import NOISE, SPARSE, draw


@pytest.mark.parametrize(
    ("threshold", "r", "expected"),
    [(0.0, [0.0, 1, -2], [0.0, 1, -2]), (1.0, [0, 3 + 4j], [0, 2.4 + 3.2j])],
)
def test_soft_threshold_at_zero(threshold, r, expected):
    r = torch.tensor(r, requires_grad=True)
    value, divergence = uvamp.SoftThreshold(threshold)(uvamp.Message(r, torch.ones(1)))
    (value.real.sum() + divergence.sum()).backward()
    assert torch.allclose(value, torch.tensor(expected)) and r.grad.isfinite().all()


def test_a_double_network_loads_in_a_new_process(tmp_path):
    A, _, y = draw(uvamp.IIDGaussian(20, 40))
    net = uvamp.VAMP(A.float(), SPARSE, NOISE, learn=True).double()
    expected = net(y).detach()
    uvamp.save(net, tmp_path / "net.safetensors")
    np.save(tmp_path / "y.npy", y)
    script = (
        "import numpy, unrolled_vamp;"
        "numpy.save('x.npy', unrolled_vamp.load('net.safetensors')(numpy.load('y.npy')).detach())"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "x.npy"), expected, atol=1e-13)


def test_the_gradient_in_a_row_orthogonal_matrix_equals_finite_differences():
    A, _, y = draw(uvamp.RowOrthogonal(4, 8), count=2, prior=uvamp.BernoulliGaussian(0.5))
    net = uvamp.VAMP(None, SPARSE, 1e-2, depth=3)
    assert torch.autograd.gradcheck(lambda matrix: net(y, matrix), A.clone().requires_grad_())
