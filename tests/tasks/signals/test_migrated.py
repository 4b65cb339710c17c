"""Stored warm networks run on the shared solver. tests/io/test_formats.py checks their outputs."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import unrolled_vamp as uvamp
from tests.problems import draw, error_db
from tests.reference.mixtures import posterior_mean, random_mixture
from unrolled_vamp.operators.matrices.real_dense import RealDense

FILES = Path(__file__).parents[2] / "io" / "formats" / "version-2"


def stored(name):
    net = uvamp.load(FILES / f"{name}.safetensors")
    return net, torch.tensor(net.recipe["y"], dtype=torch.float64)


@pytest.mark.parametrize("noise", [0.0, 0.3])
def test_a_stored_mixture_gives_the_exact_posterior_mean(noise):
    (net, y), fields = stored("warm-exact"), random_mixture(9, 2, rank=3)
    A = net.operator.matrix().numpy()
    expected = [posterior_mean(A, one, noise, *fields) for one in y.numpy()]
    np.testing.assert_allclose(net(y, noise_variance=noise), expected, atol=1e-8)


def test_real_signals_get_two_real_measurements_from_each_complex_one():
    A, x, y = draw(uvamp.IIDGaussian(3, 9, is_complex=True), prior=uvamp.Gaussian())
    fields, operator = random_mixture(9, 2), RealDense(A)
    prior = uvamp.LearnedPrior(uvamp.VectorMixture.from_covariances(*fields))
    stacked, parts = torch.cat([A.real, A.imag]).numpy(), torch.cat([y.real, y.imag], 1).numpy()
    expected = [posterior_mean(stacked, one, 0.2, *fields) for one in parts]
    np.testing.assert_allclose(uvamp.VAMP(operator, prior, 0.4)(y), expected, atol=1e-10)
    torch.testing.assert_close(operator(x.real), x.real.to(A.dtype) @ A.T)
    torch.testing.assert_close(operator.adjoint(y), (y @ A.conj()).real)
    torch.testing.assert_close(operator.matrix(), A)
    assert float(operator.energy(y)) == pytest.approx(float(A.norm() ** 2))


def test_batches_precisions_and_a_failed_neighbour():
    net, y = stored("warm")
    estimates = net(y)
    torch.testing.assert_close(net(y[1]), estimates[1])
    torch.testing.assert_close(net(y.expand(2, *y.shape))[1], estimates)
    torch.testing.assert_close(net(y.float()), estimates.float(), atol=1e-4, rtol=0)
    assert net(y[:0]).shape == (0, estimates.shape[1])
    y[0, 0] = torch.nan
    torch.testing.assert_close(net(y)[1:], estimates[1:])
    assert net.trace(y).diverged[-1, 0]


def test_it_saves_compiles_and_exports(tmp_path):
    net, y = stored("warm")
    uvamp.save(net, tmp_path / "model.safetensors")
    assert torch.equal(uvamp.load(tmp_path)(y), net(y))
    torch.testing.assert_close(torch.compile(net, fullgraph=True, backend="eager")(y), net(y))
    uvamp.export(net, tmp_path / "net.onnx")
    (x,) = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"y": y.float().numpy()})
    assert error_db(torch.from_numpy(x), net(y)).max() < -80


def test_it_refuses_another_matrix_and_state_evolution():
    net, y = stored("warm")
    with pytest.raises(uvamp.InputError, match="its own matrix"):
        net(y, 2 * net.operator.matrix())
    with pytest.raises(uvamp.InputError, match="does not cover"):
        uvamp.state_evolution(net, uvamp.Gaussian())
