import itertools
import math

import numpy as np
import pytest
import torch

from unrolled_vamp.tasks.sparse.audit import support_error
from unrolled_vamp.tasks.sparse.design import Design
from unrolled_vamp.tasks.sparse.supports import Model, Signal


@pytest.mark.parametrize("phase", [1, np.exp(0.7j)])
def test_the_chance_of_an_exchange_matches_enumeration(phase):
    """Column 1 is nearly column 0, so the posterior over all supports hesitates between them."""
    rng, noise = np.random.default_rng(0), 1e-4
    A = rng.standard_normal((12, 7)) * phase ** rng.integers(9, size=(12, 7))
    A[:, 1] = phase * A[:, 0] + 0.012 * A[:, 1]
    A /= np.linalg.norm(A, axis=0)
    x = np.array([1, 0, 0, -1, 0, 0, 0]) * phase
    y, half = A @ x, 0.5 if phase == 1 else 1

    weights, errors = [], []
    for support in map(np.array, itertools.product([0, 1], repeat=7)):
        covariance = noise * np.eye(12) + (A * support) @ A.conj().T
        solved = np.linalg.solve(covariance, np.column_stack([y, A]))
        energy = (y.conj() @ solved[:, 0]).real + np.linalg.slogdet(covariance)[1]
        size = support.sum()  # The model's prior is 1 / (size + 1), shared among its supports.
        weights.append(np.exp(-half * energy) / (size + 1) / math.comb(7, size))
        variance = support * (1 - (A.conj() * solved[:, 1:]).sum(0).real)
        errors.append(abs(support * (A.conj().T @ solved[:, 0]) - x) ** 2 + variance)
    expected = np.average(errors, axis=0, weights=weights)

    design = Design(torch.tensor(A))
    signal = Signal.of(design.operator.rotate(torch.tensor(y)), 0.0, noise)
    found = support_error(Model.of(design), signal, torch.tensor(x), torch.tensor(abs(x))).numpy()
    assert expected[0] > 0.1
    np.testing.assert_allclose(found[[0, 1, 3]], expected[[0, 1, 3]], rtol=0.25)
