"""Deep networks under ill-conditioned matrix-free operators, against exact solves."""

import math

import pytest
import torch

import unrolled_vamp as uvamp
from unrolled_vamp.evaluation.comparisons import Sample
from unrolled_vamp.evaluation.measured import _measure

PRIOR, COLUMNS = uvamp.BernoulliGaussian(0.1), 4096


def gains_on_hadamard(condition_number, shuffled=True):
    gains = torch.logspace(0, -math.log10(condition_number), COLUMNS // 2)
    if shuffled:
        gains = gains[torch.randperm(len(gains), generator=torch.Generator().manual_seed(0))]
    return uvamp.Diagonal(gains * COLUMNS**0.5 / gains.norm()) @ uvamp.ScrambledHadamard(
        COLUMNS, 0.5
    )


def counted(exact, calls, **options):
    return uvamp.MatrixFree(
        lambda x: calls.append(1) or exact.product(x),
        lambda y: calls.append(1) or exact.adjoint_product(y),
        COLUMNS,
        **options,
    )


def measured(exact, x, noise):
    return uvamp.GaussianNoise(noise).sample(exact(x), 1)


def error_db(estimate, x):
    return 10 * ((estimate - x).square().sum(-1) / x.square().sum(-1)).log10()


@pytest.mark.parametrize("condition_number", [100, 1000])
def test_it_ends_where_exact_solves_do(condition_number):
    exact, x, calls = gains_on_hadamard(condition_number), PRIOR.sample(COLUMNS, 0), []
    y, net = measured(exact, x, 2e-5), uvamp.VAMP(counted(exact, calls), PRIOR, 2e-5, depth=25)
    calls.clear()
    found, wanted = net(y), uvamp.VAMP(exact, PRIOR, 2e-5, depth=25)(y)
    assert abs(error_db(found, x) - error_db(wanted, x)) < 0.5
    assert (len(calls) <= 14 * 25) == (condition_number == 100)


def test_each_signal_chooses_its_solves_and_their_variances_are_true():
    exact, noise = gains_on_hadamard(100), torch.tensor([2e-5, 0.05])
    x = PRIOR.sample((2, COLUMNS), 0)
    y = torch.stack([measured(exact, x[k], float(noise[k])) for k in range(2)])
    net = uvamp.VAMP(counted(exact, []), PRIOR, depth=25)
    states = list(net.states(net.make_problem(y, None, noise)))
    ratios = [(r - x).square().mean(-1, keepdim=True) / t for r, t, _ in (s.noisy for s in states)]
    assert (10 * torch.stack(ratios).log10()).abs().mean(0).max() < 0.5
    torch.testing.assert_close(states[-1].estimate[1], net(y[1], None, 0.05), atol=1e-3, rtol=0)


def test_gradients_pass_through_short_solves():
    exact, x = gains_on_hadamard(100), PRIOR.sample(COLUMNS, 0, torch.float64)
    y, calls = measured(exact, x, 2e-5), []
    net = uvamp.VAMP(counted(exact, calls), PRIOR, depth=25)

    def loss(scale):
        estimates = net.estimates(scale * y, None, 1e-3 * scale**4)
        return (next(estimates) + next(estimates) - x).square().sum()

    one = torch.ones((), dtype=torch.float64, requires_grad=True)
    calls.clear()
    loss(one)
    assert len(calls) == 2 * 13
    assert torch.autograd.gradcheck(loss, one)


def test_a_ridge_that_the_steps_cannot_resolve_warns():
    exact = gains_on_hadamard(1e4)
    net = uvamp.VAMP(counted(exact, [], iterations=40), PRIOR, 1e-10, depth=2)
    with pytest.warns(UserWarning, match="did not converge in 40 iterations"):
        net(exact(PRIOR.sample(COLUMNS, 0)))


def test_state_evolution_holds_only_if_the_gains_are_in_no_order():
    exact = gains_on_hadamard(10)
    found, wanted = (
        uvamp.state_evolution(uvamp.VAMP(each, PRIOR, 2e-5, depth=6), PRIOR).nmse_db
        for each in (counted(exact, []), exact)
    )
    torch.testing.assert_close(found, wanted, atol=0.5, rtol=0)
    with pytest.raises(uvamp.OutsideTheory, match="does not mix"):
        uvamp.state_evolution(uvamp.VAMP(gains_on_hadamard(100, False), PRIOR, 2e-5), PRIOR)


@pytest.mark.parametrize("depth", [3, 25])
def test_evaluate_counts_the_layers_that_lag_behind_exact_solves(depth):
    exact, x = gains_on_hadamard(100), PRIOR.sample((1, COLUMNS), 0)
    nets = (uvamp.VAMP(each, PRIOR, 2e-5, depth) for each in (counted(exact, []), exact))
    y = measured(exact, x, 2e-5)
    found, wanted = (_measure(net, Sample(net.operator, x, y, 2e-5, None)) for net in nets)
    lag_db = 10 * (found.errors / wanted.errors).log10()
    assert (found.short_solves > 0) == (lag_db.max() > 5) == (depth == 25)
    assert found.short_solves < depth and wanted.short_solves == 0
