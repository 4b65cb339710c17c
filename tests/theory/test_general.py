"""The three general recursions, their limits and the reductions between them."""

import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp
from tests.problems import SPARSE, perturb
from unrolled_vamp import theory
from unrolled_vamp.operators.random.lazy import LazyGaussian, LazyGOE, LazyHaar
from unrolled_vamp.theory.evolution.covariances import second_moments

N = 2**16


def normal(*shape, seed):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape))


def assert_follows(iterates, limit):
    deviations = limit.covariance.diagonal().sqrt()
    gap = (second_moments(iterates) - limit.covariance) / deviations / deviations[:, None]
    assert gap.abs().max() < 0.05


def problem(columns=200):
    return SPARSE.sample(columns, 1, torch.float64), 0.01 * normal(columns // 2, seed=2)


@pytest.mark.parametrize("denoiser", [SPARSE, uvamp.SoftThreshold()])
@pytest.mark.parametrize("learn", [False, True])
def test_vamp_is_the_orthogonal_recursion(denoiser, learn):
    net = perturb(uvamp.VAMP(uvamp.Haar(100, 200, 100), denoiser, 1e-4, depth=8, learn=learn))
    x, noise = problem()
    reduction = theory.vamp_as_orthogonal(net, x, noise)
    p, q = reduction.run()
    trace = net.trace(net.operator(x) + noise)
    passed_on = torch.stack([state.message.value for state in trace.states[:-1]])
    assert (x + p - trace.messages).abs().max() < 1e-10
    assert (x + q[1:] @ reduction.matrix.T - passed_on).abs().max() < 1e-10


@pytest.mark.parametrize("denoiser", [SPARSE, uvamp.SoftThreshold()])
@pytest.mark.parametrize("scale", [1.0, 3.0])
def test_amp_is_rectangular_and_that_is_symmetric(denoiser, scale):
    net = uvamp.AMP(scale * uvamp.IIDGaussian(100, 200).sample(), denoiser, depth=8)
    x, noise = problem()
    reduction = theory.amp_as_rectangular(net, x, noise)
    p, q = reduction.run()
    trace = net.trace(net.operator(x) + noise)
    residuals = torch.stack([state.output.value for state in trace.states[:-1]])
    assert (x - p - trace.messages).abs().max() < 1e-10
    assert (noise - q[1:] / trace.states[0].output.variance.sqrt() - residuals).abs().max() < 1e-10
    symmetric = theory.rectangular_as_symmetric(*reduction[:2], *reduction.arguments)
    u, W = symmetric.run(), symmetric.matrix
    assert (u[0::2, :100] - q).abs().max() < 1e-10 and (u[1::2, 100:] - p).abs().max() < 1e-10
    assert torch.equal(W, W.T) and float(300 * W[100:, 100:].var()) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("kind", [uvamp.VAMP, uvamp.AMP])
def test_a_reductions_limit_is_the_networks_prediction(kind):
    ensemble = uvamp.IIDGaussian(400, 800)
    is_vamp = kind is uvamp.VAMP
    net = kind(ensemble, SPARSE, 1e-4, 3) if is_vamp else kind(ensemble, SPARSE, 3)
    x, noise = problem(800)
    reduction = (theory.vamp_as_orthogonal if is_vamp else theory.amp_as_rectangular)(net, x, noise)
    variances = reduction.state_evolution(samples=2**16).p.covariance.diagonal()
    expected = uvamp.state_evolution(net, x, 1e-4).true_variances
    assert torch.allclose(variances, expected, rtol=0.1)


def test_symmetric_recursion_follows_its_limit():
    recursion = theory.SymmetricRecursion(lambda u, w: torch.tanh(1.5 * u + w), depth=5)
    start, side = normal(N, seed=0).sign(), normal(N, seed=1).numpy()
    iterates, limit = recursion(LazyGOE(N), start, side), recursion.state_evolution(start, side)
    assert_follows(iterates, limit)
    assert (iterates @ start / N).abs().max() < 0.02
    expected = theory.innovation_variances(second_moments(iterates))
    assert torch.allclose(limit.innovations, expected, rtol=0.08)


def test_a_function_that_mixes_entries_gets_its_divergence():
    recursion = theory.SymmetricRecursion(lambda u, w: (u + u.roll(1, -1)).tanh(), depth=4)
    start = normal(N, seed=0)
    assert_follows(recursion(LazyGOE(N), start), recursion.state_evolution(start))


def test_rectangular_recursion_follows_its_limit():
    e = [lambda p, x, k=k: torch.tanh(p + k * x) for k in range(4)]
    recursion = theory.RectangularRecursion(e, lambda q, w: torch.relu(q) - w, depth=4)
    arguments = normal(N, seed=0), normal(N, seed=1), normal(N // 3, seed=2)
    iterates = recursion(LazyGaussian(N // 3, N), *arguments)
    for side, limit in zip(iterates, recursion.state_evolution(N // 3, *arguments), strict=True):
        assert_follows(side, limit)


def test_orthogonal_recursion_follows_its_limit():
    recursion = theory.OrthogonalRecursion(
        lambda p, x, precision: torch.tanh(precision * p + x),
        lambda q, w, precision: (q * w[0] ** 2 + w[1]) / (precision + w[0] ** 2),
        depth=4,
        scales=(lambda alpha: 2.0, lambda alpha: 1 / (1 - alpha)),
        precisions=(lambda precision, alpha: 1.0, lambda precision, alpha: 1 / (1 + alpha)),
    )
    arguments = normal(N, seed=0), normal(N, seed=1), (normal(N, seed=2), normal(N, seed=3))
    iterates = recursion(LazyHaar(torch.ones(N), N), *arguments)
    for side, limit in zip(iterates, recursion.state_evolution(*arguments), strict=True):
        assert_follows(side, limit)


def test_synchronization_reaches_the_predicted_overlap():
    x, noise = normal(N, seed=0).sign(), LazyGOE(N)
    start = 0.1 * x + 0.1**0.5 * normal(N, seed=1)
    u = theory.synchronization(1.5, 12)(lambda m: 1.5 * (m @ x) / N * x + noise(m), start)
    predicted = theory.synchronization_overlaps(1.5, 12, start=0.1)
    assert (u.tanh() @ x / N - predicted).abs().max() < 0.02
    assert float(predicted[-1]) == pytest.approx(0.692, abs=1e-3)
    assert theory.synchronization_overlaps(0.9, 100, start=0.1)[-1] < 1e-6


def test_a_batch_is_a_loop_and_a_module_trains():
    class Gain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.tensor(2.0))

        def forward(self, u, side):
            return self.gain * u

    recursion = theory.SymmetricRecursion(Gain(), depth=2)
    W, starts = normal(6, 6, seed=0), normal(3, 6, seed=1)
    assert torch.allclose(recursion(W, starts)[:, 1], recursion(W.numpy(), starts[1].numpy()))
    recursion.state_evolution(torch.ones(4), samples=1024).covariance[1, 1].backward()
    assert [float(weight.grad) for weight in recursion.parameters()] == pytest.approx([4 * 2**3])


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (lambda u, w: u.sum(), r"returned shape \(\)"),
        (lambda u, w: u[..., None], "one value for each entry"),
        (lambda u, w: 1.0, "returned a float"),
        (lambda u, w: u + torch.ones(3), "failed at iteration 0"),
        (lambda u, w: np.tanh(u), "torch functions"),
        (lambda u: u, "2 arguments"),
        (lambda u, w: (u - 1).log(), "not finite"),
        ([torch.add], "list of 2"),
    ],
)
def test_a_bad_function_is_named(f, reason):
    with pytest.raises(uvamp.InputError, match=reason):
        theory.SymmetricRecursion(f, depth=2)(torch.eye(4), torch.ones(4))


def test_other_bad_arguments_are_named():
    constant = theory.SymmetricRecursion(lambda u, w: w, depth=3)
    limit = constant.state_evolution(torch.ones(8), torch.ones(8), samples=1024)
    assert limit.stopping_depth(1e-6) == 2
    with pytest.raises(uvamp.InputError, match="singular: iterate 2"):
        _ = limit.innovations
    with pytest.raises(uvamp.InputError, match=r"must be \(4, 4\)"):
        constant(torch.ones(3, 4), torch.ones(4))
    with pytest.raises(uvamp.InputError, match="orthogonal"):
        theory.OrthogonalRecursion(torch.add, torch.add, 1)(torch.ones(4, 4), torch.ones(4))
    with pytest.raises(uvamp.OutsideTheory, match="damping"):
        theory.vamp_as_orthogonal(uvamp.VAMP(torch.eye(2), SPARSE, 1, damping=0.5), [1, 1], [1, 1])
