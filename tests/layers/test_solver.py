"""The one driver, and the promises that every layer keeps under it."""

from typing import NamedTuple

import pytest
import torch
from torch import nn

import unrolled_vamp as uvamp
from tests.operators.test_contract import OPERATORS
from tests.problems import draw, error_db
from unrolled_vamp.layers.onsager import AdaptiveDamping

PRIOR = uvamp.BernoulliGaussian(0.1)
RULES = {
    "Onsager": lambda: uvamp.Onsager(uvamp.Tunable(0.8), adaptive=True),
    "Splitting": lambda: uvamp.Splitting(uvamp.ConstantSchedule(0.1)),
}


def tensors(tree):
    if isinstance(tree, torch.Tensor):
        return [tree.clone()]
    return [leaf for field in tree for leaf in tensors(field)] if isinstance(tree, tuple) else []


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", OPERATORS)
def test_a_layer_called_twice_on_one_state_gives_one_result(name, rule):
    operator = OPERATORS[name]()
    net = uvamp.VAMP(operator, PRIOR, 1e-2, depth=3, rule=RULES[rule]())
    x = torch.randn(2, *operator.input_shape, generator=torch.Generator().manual_seed(0))
    problem = net.make_problem(operator(x.double()))
    state = uvamp.iterate(net.layers[:2], problem, net.start).state
    before = tensors((state, problem))
    first, second = (tensors(net.layers[2](state, problem)) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(tensors((state, problem)), before, rtol=0, atol=0)


class AfterCounts(NamedTuple):
    counts: torch.Tensor

    def update(self, before, after, problem, iteration):
        return self, self.counts <= iteration


@pytest.mark.parametrize("name", ["dense", "sparse", "Fourier"])
def test_each_signal_stops_with_the_estimate_of_its_own_last_layer(name):
    operator = OPERATORS[name]()
    net = uvamp.VAMP(operator, PRIOR, 1e-2, depth=5)
    x = torch.randn(4, *operator.input_shape, generator=torch.Generator().manual_seed(0))
    y, counts = operator(x.double()), torch.tensor([3, 1, 9, 2])
    solution = uvamp.iterate(net.layers, net.make_problem(y), net.start, AfterCounts(counts))
    assert solution.iterations.tolist() == [3, 1, 5, 2]
    assert solution.converged.tolist() == [True, True, False, True]
    expected = net.trace(y).estimates[solution.iterations - 1, torch.arange(4)]
    torch.testing.assert_close(solution.state.estimate, expected)


def test_a_readout_gets_the_layers_that_it_names():
    A, _, y = draw(uvamp.IIDGaussian(20, 40))
    net = uvamp.VAMP(A, PRIOR, 1e-2, depth=4)

    def average(solution, states):
        mean = torch.stack([state.estimate for state in states]).mean(0)
        return solution._replace(state=solution.state._replace(estimate=mean))

    readout = uvamp.Readout(average, layers=[1, 3])
    solution = uvamp.iterate(net.layers, net.make_problem(y), net.start, readout=readout)
    torch.testing.assert_close(solution.state.estimate, net.trace(y).estimates[1::2].mean(0))


def test_adaptive_damping_leaves_a_healthy_run_alone():
    A = uvamp.IIDGaussian(500, 1000).sample()
    y = PRIOR.sample((8, 1000), 0, A.dtype) @ A.T
    plain, damped = (
        uvamp.VAMP(A, PRIOR, 1e-6, 4, rule=uvamp.Onsager(adaptive=each))(y)
        for each in (False, True)
    )
    torch.testing.assert_close(damped, plain)


def test_adaptive_damping_reaches_the_fixed_point_of_an_unstable_linear_map():
    operator, slopes = uvamp.Dense(torch.eye(3)), torch.tensor([[-0.9], [-3.0], [0.5]])
    r, damping = torch.ones(3, 3), AdaptiveDamping(torch.ones(3, 1), torch.zeros(3, 3))
    for _ in range(2):
        damping = damping.after(slopes * r - r, operator)
        r = r + damping.weight * damping.update
    torch.testing.assert_close(r[:, 0], torch.tensor([0.0, 0.0, 0.25]))


def test_a_given_noise_variance_is_never_changed():
    A, x, _ = draw(uvamp.IIDGaussian(50, 100))
    y = x @ A.T + 0.1 * torch.randn(len(x), 50, generator=torch.Generator().manual_seed(0))
    tuning = uvamp.VAMP(A, PRIOR, depth=20, self_tuning=True)
    assert (uvamp.assess(tuning, y).noise_variance > 1e-3).all()
    told = uvamp.VAMP(A, PRIOR, 1e-5, depth=20, self_tuning=True)
    for result in (uvamp.assess(told, y), uvamp.assess(tuning, y, noise_variance=1e-5)):
        torch.testing.assert_close(result.noise_variance, torch.full_like(y[:, 0], 1e-5))


def test_the_picture_network_believes_that_a_sinogram_is_exact():
    grid = torch.linspace(-1, 1, 24)
    x = (grid**2 + grid[:, None] ** 2 < 0.5).float()
    x[9:14, 12:16] += 0.5
    net, scanner = uvamp.load("image"), uvamp.Radon((24, 24), torch.arange(0, 180, 5.0))
    result = uvamp.assess(net, scanner(x), scanner, 0.0)
    assert result.noise_variance < 1e-8
    assert error_db(result.estimate.flatten(), x.flatten()) < -35


def test_activation_checkpointing_keeps_the_gradient_under_an_iterative_operator():
    operator = uvamp.Blur(uvamp.patterns.gaussian_kernel(0.8), (8, 8))
    x = torch.rand(operator.input_shape, generator=torch.Generator().manual_seed(0))
    denoiser = uvamp.UNetDenoiser([4], [1], variance_output=True)
    nn.init.normal_(denoiser.tail.weight, std=0.05, generator=torch.Generator().manual_seed(0))
    net = uvamp.ImageNetwork(operator, denoiser, 1e-4, 3, learn=True, learned_schedule=True)
    gradients = []
    for net.activation_checkpointing in (False, True):
        loss = (net(operator(x)) - x).square().sum()
        gradients.append(torch.autograd.grad(loss, net.denoiser.tail.weight)[0])
    assert gradients[0].norm() > 0
    torch.testing.assert_close(*gradients)


def test_a_copy_for_another_matrix_forgets_what_was_recorded_of_the_first():
    net = uvamp.VAMP(uvamp.IIDGaussian(20, 40), PRIOR, 1e-4)
    net.recipe = {"measurements": {"level": [5.0, 6.0]}, "result": {"nmse_db": [-1]}, "data": {}}
    assert net.for_operator(uvamp.IIDGaussian(30, 40).sample()).recipe == {"data": {}}
    assert net.for_operator(None, 1e-3).recipe == net.recipe


def test_a_thin_volume_is_not_taken_for_a_colour_picture():
    operator = uvamp.Mask(torch.rand(16, 16, 4, generator=torch.Generator().manual_seed(0)) < 0.7)
    x = torch.linspace(1, 2, 16)[:, None, None].expand(16, 16, 4)
    estimate = uvamp.ImageNetwork(None, uvamp.WaveletShrinkage())(operator(x), operator)
    assert error_db(estimate.flatten(), x.flatten()) < -15
