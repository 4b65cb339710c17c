"""The posterior over supports, against enumeration, and its use by ``reconstruct``."""

import itertools
import pickle

import numpy as np
import pytest
import torch
from scipy.special import beta, logsumexp, softmax

import unrolled_vamp as uvamp
from unrolled_vamp.tasks.sparse import inclusions, sampling
from unrolled_vamp.tasks.sparse.design import Design
from unrolled_vamp.tasks.sparse.supports import Model, Neighbours, Signal, SupportChoice, SupportFit


def problem(phase):
    """Column 1 is nearly column 0, and column 3's effect is faint."""
    rng = np.random.default_rng(0)
    A = rng.standard_normal((14, 5)) * phase ** rng.integers(9, size=(14, 5))
    A[:, 1] = phase * A[:, 0] + 0.15 * A[:, 1]
    A /= np.linalg.norm(A, axis=0)
    y = A @ [2, 0, 0, -0.5, 0] + 0.15 * rng.standard_normal(14) * phase ** rng.integers(9, size=14)
    design = Design(torch.tensor(A))
    modes = design.operator.rotate(torch.tensor(y))
    return A, y, Model.of(design), Signal.of(modes, np.vdot(y, y).real - modes.norm() ** 2)


@pytest.mark.parametrize("phase", [1, np.exp(0.7j)])
def test_inclusions_match_enumeration(phase, monkeypatch):
    A, y, model, signal = problem(phase)
    supports, logs = np.array(list(itertools.product([0, 1], repeat=5))), []
    tau, gain = model.backgrounds[:, None], np.exp(np.arange(0.25, 14, 0.5))
    hyper = -np.log(gain) / 2 - 6 / gain - (tau > 0) * np.log(len(tau) - 1)
    for support in supports:
        variances = tau[..., None] + (gain / model.typical[:, None])[..., None] * support
        covariance = np.eye(14) + (A * variances[..., None, :]) @ A.conj().T
        energy = (np.linalg.solve(covariance, y) @ y.conj()).real
        fit = -signal.half * (np.linalg.slogdet(covariance)[1] + 14 * np.log(energy))
        k = support.sum()
        logs.append(logsumexp(fit + hyper) + np.log(beta(k + 1, 6 - k) / (k + 1)))
    expected = np.exp(logs - logsumexp(logs)) @ supports
    monkeypatch.setattr(sampling, "_MOVES_PER_COLUMN", 10**4)
    found = sampling.sample(model, signal, torch.eye(5)[0], 6000).inclusion
    assert 0.2 < expected[:2].min() < 0.9
    np.testing.assert_allclose(found, expected, atol=0.05)


@pytest.mark.parametrize("phase", [1, np.exp(0.7j)])
def test_moves_leave_what_a_fresh_fit_gives(phase):
    _, _, model, signal = problem(phase)
    moved = Neighbours(SupportFit(model, signal, SupportChoice(np.array([0, 3]), 2, 4.0)))
    for move, which in (moved.add, 1), (moved.add, 4), (moved.drop, 0), (moved.add, 2):
        move(which)
    fresh = Neighbours(SupportFit(model, signal, SupportChoice(np.array(moved.support), 2, 4.0)))
    np.testing.assert_allclose(moved.inclusion(), fresh.inclusion(), atol=1e-10)
    np.testing.assert_allclose(moved.cavity()[0], fresh.cavity()[0], atol=1e-10)


@pytest.mark.parametrize("support", [[], [3], [4, 0]])
def test_the_chances_of_a_new_slot_match_fresh_fits(support):
    _, _, model, signal = problem(1)
    fits = [
        SupportFit(model, signal, SupportChoice(np.array(support + more, int), 2, 4.0))
        for more in ([], *([j] for j in range(5) if j not in support))
    ]
    near, expected = Neighbours(fits[0]), softmax([fit.log_posterior for fit in fits])[1:]
    np.testing.assert_allclose(np.delete(near.chances(None), support), expected)
    one_by_one = sum(near.chances(slot) for slot in (None, *range(len(support))))
    np.testing.assert_allclose(near.inclusion(), one_by_one)


def test_reconstruct_shares_an_effect_between_close_columns_once_it_is_asked(monkeypatch):
    rng, calls = np.random.default_rng(0), []
    A = rng.standard_normal((60, 12))
    A[:, 1] = A[:, 0] + 2e-3 * A[:, 1]
    y = np.float32(1e3 * (A[:, 0] + A[:, 5] + 0.2 * rng.standard_normal((2, 2, 60))))
    y[0, 1], y[1, 1] = 0, np.nan
    monkeypatch.setattr(inclusions, "sample", lambda *a: calls.append(a) or sampling.sample(*a))
    result = pickle.loads(pickle.dumps(uvamp.reconstruct(A, y)))
    assert not calls
    assert torch.allclose(result.inclusion[:, 0, [0, 1, 5]], torch.tensor([0.5, 0.5, 1]), atol=0.15)
    assert not result.inclusion[0, 1].any() and result.inclusion[1, 1].isnan().all()
    lower, upper = (end[:, 0, :2] for end in result.interval(0.99))
    assert (lower < 0).all() and (upper > 1e3).all() and lower.dtype == torch.float32
    assert len(calls) == 2
