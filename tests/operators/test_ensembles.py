import pytest
import torch

import unrolled_vamp as uvamp


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("shape", [(200, 400), (300, 300), (400, 200)])
def test_the_limit_spectrum_has_a_draws_moments(shape, is_complex):
    ensemble = uvamp.IIDGaussian(*shape, is_complex=is_complex)
    drawn, limit = torch.linalg.svdvals(ensemble.sample()), ensemble.spectrum()
    for order in (1, 2, 4):
        expected = float(limit.weights @ limit.singular_values**order)
        assert float((drawn**order).sum() / shape[1]) == pytest.approx(expected, rel=0.03)


def test_haar_has_the_given_spectrum_and_no_preferred_sign():
    ensemble = uvamp.Haar(3, 4, singular_values=[3.0, 1.0])
    draws = torch.stack([ensemble.sample(seed) for seed in range(500)])
    torch.testing.assert_close(torch.linalg.svdvals(draws[0]), torch.tensor([3.0, 1, 0]).double())
    assert draws.mean(0).abs().max() < 0.15


def test_a_seed_fixes_the_matrix_and_is_not_shared_with_signals():
    matrix = uvamp.IIDGaussian(16, 64, seed=3).sample()
    assert torch.equal(matrix, uvamp.IIDGaussian(16, 64).sample(3))
    assert not torch.allclose(4 * matrix, uvamp.Gaussian().sample((16, 64), 3, torch.float64))


@pytest.mark.parametrize("condition_number", [1, 29, 31, 1e6])
def test_factors_are_exact_at_any_condition_number(condition_number):
    matrix = uvamp.Haar(40, 60, condition_number).sample()
    operator = uvamp.Dense(matrix)
    right = operator.right.value
    torch.testing.assert_close(operator.matrix(), matrix, atol=1e-13, rtol=0)
    torch.testing.assert_close(right @ right.T, torch.eye(40).double(), atol=1e-12, rtol=0)
