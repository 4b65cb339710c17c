"""The theory's functions under autocast, and on empty batches, NumPy arrays and masked arrays."""

import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp
from tests.problems import SPARSE
from unrolled_vamp import theory

MATRIX = uvamp.RowOrthogonal(40, 40).sample().float()
SIGNALS = SPARSE.sample((3, 40), 0)


def mixed(u, *_):
    """A function with a matrix product inside, which autocast would round."""
    return (u @ MATRIX).tanh() / 2


ON_SIGNALS = {
    "symmetric": lambda x: theory.SymmetricRecursion(mixed, 2)(MATRIX, x)[-1],
    "rectangular": lambda x: theory.RectangularRecursion(mixed, mixed, 2)(MATRIX, x).p[-1],
    "orthogonal": lambda x: theory.OrthogonalRecursion(mixed, mixed, 2)(MATRIX, x).q[-1],
    "violation": lambda x: theory.lasso_violation(MATRIX, x, x, 0.1),
    "linear": lambda x: theory.best_linear(MATRIX.numpy(), x, 0.1, SIGNALS.numpy()),
    "oracle": lambda x: theory.known_support(MATRIX.numpy(), x, 0.1, x),
    "fresh": lambda x: list(theory.fresh_matrix_estimates(uvamp.AMP(None, mixed, 2), x, 30, 0))[-1],
}


@pytest.mark.parametrize("name", ON_SIGNALS)
def test_functions_of_signals(name):
    run = ON_SIGNALS[name]
    expected = run(SIGNALS)
    with torch.autocast("cpu"):
        assert torch.equal(run(SIGNALS), expected)
    assert torch.equal(run(SIGNALS.numpy()), expected)
    assert run(SIGNALS[:0]).shape == expected[:0].shape
    with pytest.raises(uvamp.InputError, match="masked"):
        run(np.ma.masked_equal(SIGNALS.numpy(), 0))


def test_a_prediction_from_signals_keeps_full_precision():
    def predict(signals):
        net = uvamp.VAMP(None, mixed, 1e-2, depth=2)
        return uvamp.state_evolution(net, signals, matrix=MATRIX[:20]).error_covariance

    expected = predict(SIGNALS)
    with torch.autocast("cpu"):
        assert torch.equal(predict(SIGNALS), expected)
    with pytest.raises(uvamp.InputError, match="masked"):
        predict(np.ma.masked_equal(SIGNALS.numpy(), 0))


def test_masked_precisions_and_no_examples_are_refused():
    precision = np.ma.masked_equal([[0.0], [1.0], [1.0]], 0)
    with pytest.raises(uvamp.InputError, match="precision has masked"):
        theory.OrthogonalRecursion(mixed, mixed, 2)(MATRIX, SIGNALS, precision=precision)
    with pytest.raises(uvamp.InputError, match="number of examples"):
        theory.best_linear(MATRIX, SIGNALS, 0.1, SIGNALS[:0])
