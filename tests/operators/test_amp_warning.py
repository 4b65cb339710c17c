import warnings

import pytest

import unrolled_vamp as uvamp
from benchmarks.hard_problems import PROBLEMS, Problem, conditioned

CASES = PROBLEMS | {f"condition number {k}": Problem(conditioned(k)) for k in (1, 3, 10)}


@pytest.mark.parametrize(
    "name",
    [
        "condition number 10",
        "0/1, half ones",
        "0/1, 3% ones",
        "columns correlated 0.9",
        "blur of width 1",
    ],
)
def test_amp_warns_where_it_diverges(name):
    A, _, y = CASES[name].draw(4)
    with pytest.warns(UserWarning, match="likely to diverge.*Use VAMP"):
        net = uvamp.AMP(A, uvamp.BernoulliGaussian(0.1), balance=False)
    assert net.trace(y).diverged[-1].all()
    assert not uvamp.assess(net, y).reliable.any()


def test_amp_warns_where_a_variance_for_each_entry_hides_the_divergence():
    A, _, y = CASES["condition number 1e3"].draw(4)
    with pytest.warns(UserWarning, match="likely to diverge.*trial"):
        net = uvamp.AMP(A, uvamp.BernoulliGaussian(0.1), depth=25)
    assert not uvamp.assess(net, y).reliable.any()


@pytest.mark.parametrize(
    "name",
    [
        "standard",
        "condition number 1",
        "condition number 3",
        "random cosines",
        "0/1, 3% ones",
        "column norms span 10",
    ],
)
def test_amp_is_silent_where_it_works(name):
    A, _, y = CASES[name].draw(4)
    with warnings.catch_warnings(action="error"):
        net = uvamp.AMP(A, uvamp.BernoulliGaussian(0.1))
    assert uvamp.assess(net, y).reliable.all()
