import copy
import pickle
import weakref

import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp
from tests.problems import NOISE, SPARSE, draw, perturb

# These tests are about calls. Their problem is so small that the layers often oscillate.
pytestmark = pytest.mark.filterwarnings("ignore:.*diverged")

A, X, Y = draw(uvamp.IIDGaussian(20, 40), 40)
MAKERS = {
    "vamp": lambda A, denoiser=SPARSE, **options: uvamp.VAMP(A, denoiser, NOISE, 4, **options),
    "amp": lambda A, denoiser=SPARSE, **options: uvamp.AMP(A, denoiser, 4, **options),
}


@pytest.fixture(params=MAKERS)
def make(request):
    return MAKERS[request.param]


@pytest.mark.parametrize("batch", [(), (0,), (1,), (2,), (20,), (40,), (2, 3)])
def test_any_batch_equals_a_loop(make, batch):
    net, count = make(A), int(np.prod(batch))
    y = Y[:count].reshape(*batch, 20).clone()
    trace = net.trace(y)
    assert trace.estimates.shape == trace.messages.shape == (4, *batch, 40)
    assert trace.variances.shape == trace.clipped.shape == trace.diverged.shape == (4, *batch)
    assert torch.equal(y.reshape(-1, 20), Y[:count])
    assert torch.equal(net(y), trace.estimates[-1])
    for row, estimate in zip(Y, net(y).reshape(-1, 40), strict=False):
        torch.testing.assert_close(estimate, net(row))


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128]
)
@pytest.mark.parametrize("matrix", [A, A.float(), A.sign().int(), A.numpy().astype(">f8")[::-1]])
def test_dtype_follows_the_input(make, matrix, dtype):
    estimate = make(matrix)(Y.to(dtype))
    assert estimate.dtype == dtype and estimate.isfinite().all()


def test_real_and_complex_mix_without_loss(make):
    torch.testing.assert_close(make(A)(1j * Y), make(A + 0j)(1j * Y))
    torch.testing.assert_close(make(1j * A).float()(Y), make(1j * A)(Y + 0j), atol=1e-4, rtol=0)


def test_operator_and_noise_at_the_call():
    noise = torch.logspace(-5, -2, 40, dtype=torch.float64)
    estimates = uvamp.VAMP(None, SPARSE, depth=4)(Y, A, noise_variance=noise)
    torch.testing.assert_close(estimates[7], uvamp.VAMP(A, SPARSE, noise[7], depth=4)(Y[7]))


def test_a_nan_signal_is_flagged_alone(make):
    y = Y[:3].clone()
    y[1, 0] = torch.nan
    trace = make(A).trace(y)
    assert trace.diverged[-1].tolist() == [False, True, False]
    assert torch.equal(trace.estimates[-1, ::2], make(A)(Y[:3])[::2])


@pytest.mark.parametrize("denoiser", [SPARSE, uvamp.SoftThreshold()])
def test_zero_and_constant_measurements(make, denoiser):
    y = torch.tensor([[0.0], [1.0]]).expand(2, 20).clone().requires_grad_()
    estimate = make(A, denoiser)(y, noise_variance=0.0)
    estimate.sum().backward()
    assert not estimate[0].any() and estimate.isfinite().all() and y.grad.isfinite().all()


@pytest.mark.filterwarnings("ignore:.*AMP")
def test_divergence_is_flagged():
    matrix, _, y = draw(uvamp.Haar(100, 200, 100))
    assert uvamp.AMP(matrix, SPARSE).trace(y).diverged[-1].all()
    assert not uvamp.VAMP(matrix, SPARSE, NOISE).trace(y).diverged.any()


@pytest.mark.parametrize("slope", [-0.1, 0.0, 1.0, 2.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_denoiser_of_any_slope_stays_finite(slope, dtype):
    y = Y.to(dtype).clone().requires_grad_()
    trace = uvamp.VAMP(A, lambda r: slope * r, NOISE, depth=10).trace(y)
    trace.estimates[-1].sum().backward()
    assert trace.estimates.isfinite().all() and y.grad.isfinite().all()
    assert (trace.variances > 0).all() and trace.clipped.all()


def test_variance_bounds_hold_and_are_flagged():
    trace = uvamp.VAMP(A, SPARSE, NOISE, variance_bounds=(1e-2, 1.0)).trace(Y)
    assert trace.variances.min() >= 1e-2 > uvamp.VAMP(A, SPARSE, NOISE).trace(Y).variances.min()
    assert trace.clipped[-1].any() and not trace.clipped[0].all()


def test_fixed_mode_is_differentiable_in_y(make):
    y = Y[0].clone().requires_grad_()
    assert torch.autograd.gradcheck(make(A), y, fast_mode=True, check_forward_ad=True)


def test_every_learned_weight_gets_a_gradient(make):
    net = make(A, learn=("denoiser", "noise", "damping", "matrices"))
    (net(Y) - X).square().sum().backward()
    # The last layer's damping shapes only a message that no layer reads.
    assert all(weight.grad.abs().sum() > 0 for weight in net.layers[:-1].parameters())
    assert not any(weight.requires_grad for weight in SPARSE.parameters())


def test_tying(make):
    def weights(**options):
        return sum(w.numel() for w in make(A, learn="matrices", **options).parameters())

    assert weights(tied="matrices") < weights() / 3


def test_weights_fitted_to_one_matrix_refuse_another(make):
    net, other = make(A, learn="matrices"), uvamp.IIDGaussian(20, 40, seed=1).sample()
    torch.testing.assert_close(net(Y, other), make(other)(Y))
    torch.testing.assert_close(perturb(net)(Y, A), net(Y))
    with pytest.raises(uvamp.InputError, match="fitted to its own matrix"):
        net(Y, other)


def test_inference_keeps_one_layer_at_a_time():
    net, seen, alive = uvamp.VAMP(A, SPARSE, NOISE, depth=30), [], []

    def watch(_layer, _inputs, state):
        seen.extend(map(weakref.ref, (state.estimate, state.noisy.value, state.message.value)))
        alive.append(sum(reference() is not None for reference in seen))

    for layer in net.layers:
        layer.register_forward_hook(watch)
    net(Y)
    assert max(alive) == alive[1]


def test_torch_transforms(make):
    net, y = perturb(make(A, learn=True)), Y[:4].float()
    expected = net(y)
    torch.testing.assert_close(torch.compile(net, fullgraph=True, backend="eager")(y), expected)
    torch.testing.assert_close(torch.vmap(net)(y), expected, atol=1e-3, rtol=0)
    for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net)), torch.nn.Sequential(net)):
        assert torch.equal(twin(y), expected)
    with torch.autocast("cpu"):
        assert net.trace(y).variances.dtype == torch.float32 and torch.equal(net(y), expected)


def test_activation_checkpointing_gives_the_same_gradient(make):
    net, gradients = make(A, learn=True), []
    for net.activation_checkpointing in (False, True):
        gradients.append(torch.autograd.grad(net(Y).sum(), list(net.layers[0].parameters())))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: uvamp.VAMP(A * torch.nan, SPARSE, NOISE), "matrix A holds nan"),
        (lambda: uvamp.AMP(A * 0, SPARSE), "all zero"),
        (lambda: uvamp.VAMP(A[0], SPARSE, NOISE), r"shape \(M, N\)"),
        (lambda: uvamp.VAMP("A.npy", SPARSE, NOISE), "array of numbers"),
        (lambda: uvamp.VAMP(A, SPARSE, -1.0), "noise_variance"),
        (lambda: uvamp.VAMP(A, SPARSE)(Y), "noise_variance is needed"),
        (lambda: uvamp.VAMP(A, SPARSE)(Y, noise_variance=-torch.ones(40)), "noise_variance"),
        (lambda: uvamp.VAMP(A, SPARSE)(Y, noise_variance=torch.ones(3)), "one per signal"),
        (lambda: uvamp.VAMP(None, SPARSE, NOISE)(Y), "no matrix"),
        (lambda: uvamp.VAMP(A, SPARSE, NOISE, depth=0), "depth"),
        (lambda: uvamp.AMP(A, SPARSE, depth=10**9), "depth must be between 1 and 10,000"),
        (lambda: uvamp.VAMP(A, SPARSE, NOISE, learn="gain"), "choices are"),
        (lambda: uvamp.VAMP(A, SPARSE, NOISE, damping=0), "damping"),
        (lambda: uvamp.VAMP(A, SPARSE, NOISE, variance_bounds=(2, 1)), "variance_bounds"),
        (lambda: uvamp.VAMP(A, SPARSE, NOISE)(Y.T), r"pass y\.T"),
        (lambda: uvamp.VAMP(A, 0.1, NOISE), "denoiser must be"),
        (lambda: uvamp.VAMP(A, lambda r: r[:, :3], NOISE)(Y), "shaped as its input"),
        (lambda: uvamp.BernoulliGaussian(1.5), "density"),
        (lambda: uvamp.GaussianMixture([1, 1], [0], [1]), "weights"),
        (lambda: uvamp.Haar(3, 4, 0.5), "condition_number"),
        (lambda: uvamp.IIDGaussian(10**6, 10**6).sample(), "limit"),
    ],
)
def test_bad_arguments_name_the_cause(call, message):
    with pytest.raises(uvamp.InputError, match=message):
        call()


def test_the_networks_own_matrix_given_again_keeps_its_form():
    matrix = A * torch.logspace(0, 1, 40)
    net = uvamp.VAMP(uvamp.Balanced.of(uvamp.Dense(matrix)), SPARSE, NOISE, depth=4)
    assert net.operator_for(matrix) is net.operator
    assert isinstance(net.operator_for(A), uvamp.Dense)


def test_a_compiled_network_takes_a_new_noise_variance():
    net = uvamp.VAMP(A, SPARSE, depth=1)
    compiled = torch.compile(net, fullgraph=True, backend="eager")
    for noise in (1e-2, 1e-3, 1e-4):
        torch.testing.assert_close(compiled(Y, None, noise), net(Y, None, noise))


def test_a_large_batch_gives_in_pieces_what_it_gives_whole():
    net = uvamp.VAMP(uvamp.IIDGaussian(32, 512), uvamp.BernoulliGaussian(0.02), 1e-3, 2, learn=True)
    y = torch.randn(2101, 32, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    sizes = []
    net.layers[0].register_forward_hook(lambda _, __, state: sizes.append(len(state.estimate)))
    in_pieces, whole = net(y), net(y, noise_variance=1e-3)
    assert sizes == [1051, 1050, 2101]
    torch.testing.assert_close(in_pieces, whole)
    gradients = [torch.autograd.grad(x.sum(), list(net.parameters())) for x in (in_pieces, whole)]
    torch.testing.assert_close(*gradients)
