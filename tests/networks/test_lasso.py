"""The LASSO solvers and the baselines."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Lasso

import unrolled_vamp as uvamp
from tests.problems import NOISE, SPARSE, draw, error_db, perturb
from unrolled_vamp import theory
from unrolled_vamp.networks.amp import UncorrectedAMP
from unrolled_vamp.networks.baselines.ista import FISTA, ISTA, LISTA
from unrolled_vamp.networks.baselines.lasso import LassoAMP, LassoVAMP

IID, ILL = uvamp.IIDGaussian(100, 200), uvamp.Haar(100, 200, condition_number=100)


@pytest.mark.parametrize(
    ("solver", "ensemble", "scale"),
    [
        (LassoAMP, IID, 1.0),
        (LassoAMP, uvamp.IIDGaussian(150, 100), 30.0),
        (LassoVAMP, IID, 1e-3),
        (LassoVAMP, ILL, 1.0),
        (LassoVAMP, uvamp.IIDGaussian(150, 100), 1.0),
        (FISTA, IID, 1.0),
        (ISTA, IID, 5.0),
    ],
)
@pytest.mark.parametrize("penalty", [0.118, 100.0])
def test_solvers_agree_with_scikit_learn(solver, ensemble, scale, penalty):
    A, _, y = draw(ensemble, count=5, noise_variance=0.01)
    expected = Lasso(penalty / len(A), fit_intercept=False, tol=1e-12, max_iter=10**5)
    expected = expected.fit(A.numpy(), y.T.numpy()).coef_
    A, y, penalty = scale * A, scale * y, scale**2 * penalty
    estimate = (solver(A, penalty, 1500) if solver is ISTA else solver(A, penalty))(y)
    assert np.abs(estimate.numpy() - expected).max() < 1e-6
    assert theory.lasso_violation(A, y, estimate, penalty).max() < 1e-4


@pytest.mark.parametrize("solver", [LassoAMP, LassoVAMP, FISTA])
def test_complex_solutions_are_optimal_with_the_matrix_given_per_call(solver):
    A, _, y = draw(uvamp.IIDGaussian(40, 80, is_complex=True), noise_variance=0.01)
    y[0] = 0
    estimate = solver(None, 0.2, depth=400)(y, A)
    assert theory.lasso_violation(A, y, estimate, 0.2).max() < 1e-5
    assert theory.lasso_violation(A, y, 0.9 * estimate, 0.2)[1:].min() > 0.1


def test_fista_is_beck_and_teboulles():
    A, _, y = (array.numpy() for array in draw(IID))
    step, x, point, weight = np.linalg.norm(A, 2) ** -2, 0, np.zeros((3, 200)), 1
    for _ in range(20):
        r = point + step * (y - point @ A.T) @ A
        new, next_weight = (
            np.sign(r) * np.maximum(abs(r) - 0.05 * step, 0),
            0.5 + np.hypot(0.5, weight),
        )
        x, point, weight = new, new + (weight - 1) / next_weight * (new - x), next_weight
    assert np.allclose(FISTA(uvamp.Dense(A), 0.05, depth=20)(y), x, atol=1e-12)


def test_lista_starts_as_ista_and_learns():
    A, x, y = draw(uvamp.IIDGaussian(20, 40), count=2000)
    net, x, y = LISTA(A, 0.2, depth=4), x.float(), y.float()
    assert torch.allclose(net(y), ISTA(A, 0.2, depth=4)(y))
    before, optimizer = (
        (net(y[1000:]) - x[1000:]).square().mean(),
        torch.optim.Adam(net.parameters(), 0.03),
    )
    for _ in range(100):
        optimizer.zero_grad()
        (net(y[:1000]) - x[:1000]).square().mean().log().backward()
        optimizer.step()
    assert (net(y[1000:]) - x[1000:]).square().mean() < 0.5 * before
    with pytest.raises(uvamp.InputError, match="another matrix"):
        net(y, A.flip(0))


@pytest.mark.parametrize("kind", [ISTA, FISTA, LISTA, LassoAMP, LassoVAMP, UncorrectedAMP])
@pytest.mark.filterwarnings("ignore:.*have not reached")  # Four layers are too few.
def test_save_and_load(kind, tmp_path):
    A, _, y = draw(uvamp.IIDGaussian(20, 40))
    net = perturb(kind(A, SPARSE if kind is UncorrectedAMP else 0.1, depth=4))
    uvamp.save(net, tmp_path / "model.safetensors")
    assert torch.equal(uvamp.load(tmp_path / "model.safetensors").trace(y).estimates[-1], net(y))
    with pytest.raises(uvamp.OutsideTheory):
        uvamp.state_evolution(net, SPARSE, NOISE)


@pytest.mark.filterwarnings("ignore:.*diverged")  # Without the term it must.
def test_the_onsager_term_stands_in_for_fresh_matrices():
    A, x, y = draw(uvamp.IIDGaussian(250, 500), count=10)
    assert error_db(UncorrectedAMP(A, SPARSE, 10)(y), x).min() > -3
    net, x = uvamp.AMP(None, SPARSE, depth=10), SPARSE.sample((8, 2**13), 0, torch.float64)
    estimates = torch.stack([*theory.fresh_matrix_estimates(net, x, 2**12, 1e-3)])
    predicted = uvamp.state_evolution(net, SPARSE, 1e-3, IID).mse
    assert torch.allclose((estimates - x).square().mean((1, 2)), predicted, rtol=0.15)


@pytest.mark.parametrize("solver", [uvamp.LassoAMP, uvamp.LassoVAMP])
def test_a_solver_that_stops_short_says_so(solver):
    net = solver(uvamp.IIDGaussian(50, 100), penalty=0.01, depth=3)
    with pytest.warns(UserWarning, match="2 of 2 signals have not reached"):
        net(torch.ones(2, 50))
