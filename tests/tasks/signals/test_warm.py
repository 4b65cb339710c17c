import numpy as np
import onnxruntime
import pytest
import torch

import unrolled_vamp as uvamp
from tests.problems import draw, error_db, perturb
from tests.reference.mixtures import posterior_mean, random_mixture
from unrolled_vamp.denoisers.vector_mixture import VectorMixture
from unrolled_vamp.operators.matrices.real_dense import RealDense
from unrolled_vamp.tasks.signals.convolutional import ConvDenoiser
from unrolled_vamp.tasks.signals.warm import WarmVAMP


def problem(rows=5, is_complex=False):
    return draw(uvamp.IIDGaussian(rows, 9, is_complex=is_complex), prior=uvamp.Gaussian())


def trained_like(depth=3):
    A, _, y = problem()
    prior = VectorMixture.from_covariances(*random_mixture(9, 2, rank=3), rank=3)
    denoiser = ConvDenoiser(prior, channels=4, dilations=[1, 2])
    return perturb(WarmVAMP(A, denoiser, 0.01, depth, learn=True)), y


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize(("rows", "noise"), [(5, 0.3), (5, 0.0), (14, 0.3)])
def test_first_layer_is_the_exact_posterior_mean(is_complex, rows, noise):
    (A, _, y), fields = problem(rows, is_complex), random_mixture(9, 3, is_complex, rank=4)
    net = WarmVAMP(A, VectorMixture.from_covariances(*fields, rank=4))
    expected = [posterior_mean(A.numpy(), one, noise, *fields) for one in y.numpy()]
    np.testing.assert_allclose(net(y, noise_variance=noise), expected, atol=1e-10)


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("noise", [0.0, 0.3])
def test_untrained_layers_keep_the_best_linear_estimate(is_complex, noise):
    (A, _, y), fields = problem(5, is_complex), random_mixture(9, 1, is_complex)
    net = WarmVAMP(A, ConvDenoiser(VectorMixture.from_covariances(*fields), 2, [1]), noise, 30)
    expected = [posterior_mean(A.numpy(), one, noise, *fields) for one in y.numpy()]
    np.testing.assert_allclose(net.trace(y).estimates, [expected] * 30, atol=1e-10)


def test_real_signals_get_two_real_measurements_from_each_complex_one():
    (A, x, y), fields = problem(3, is_complex=True), random_mixture(9, 2)
    operator, stacked = RealDense(A), torch.cat([A.real, A.imag]).numpy()
    net = WarmVAMP(operator, VectorMixture.from_covariances(*fields), 0.4)
    parts = torch.cat([y.real, y.imag], 1).numpy()
    expected = [posterior_mean(stacked, one, 0.2, *fields) for one in parts]
    np.testing.assert_allclose(net(y), expected, atol=1e-10)
    torch.testing.assert_close(operator(x.real), x.real.to(A.dtype) @ A.T)
    torch.testing.assert_close(operator.adjoint(y), (y @ A.conj()).real)
    torch.testing.assert_close(operator.matrix(), A)
    assert float(operator.energy(y)) == pytest.approx(float(A.norm() ** 2))


def test_batches_precisions_and_a_failed_neighbour():
    net, y = trained_like()
    estimates = net(y)
    torch.testing.assert_close(net(y[1]), estimates[1])
    torch.testing.assert_close(net(y.expand(2, 3, 5))[1], estimates)
    torch.testing.assert_close(net(y.float()), estimates.float(), atol=1e-4, rtol=0)
    assert net(y[:0]).shape == (0, 9)
    y[0, 0] = torch.nan
    torch.testing.assert_close(net(y)[1:], estimates[1:])
    assert net.trace(y).diverged[-1, 0]


def test_it_saves_compiles_and_exports(tmp_path):
    net, y = trained_like(depth=2)
    uvamp.save(net, tmp_path / "model.safetensors")
    loaded = uvamp.load(tmp_path)
    assert torch.equal(loaded(y), net(y))
    assert loaded.layers[1].denoiser is loaded.denoiser
    torch.testing.assert_close(torch.compile(net, fullgraph=True, backend="eager")(y), net(y))
    uvamp.export(net, tmp_path / "net.onnx")
    (x,) = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"y": y.float().numpy()})
    assert error_db(torch.from_numpy(x), net(y)).max() < -80


def test_what_it_cannot_do_is_refused():
    net, y = trained_like()
    with pytest.raises(uvamp.InputError, match="its own matrix"):
        net(y, 2 * problem()[0])
    with pytest.raises(uvamp.InputError, match="does not cover"):
        uvamp.state_evolution(net, uvamp.Gaussian())
    with pytest.raises(uvamp.InputError, match="9 entries, but the matrix has 4"):
        WarmVAMP(torch.eye(4), net.denoiser)
    with pytest.raises(uvamp.InputError, match="needs a VectorMixture"):
        WarmVAMP(torch.eye(4), ConvDenoiser())
