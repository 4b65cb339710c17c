"""A weight for each measurement gives what the problem whitened by hand gives."""

import numpy as np
import pandas as pd
import pytest
import torch

import unrolled_vamp as uvamp
from tests.problems import error_db
from unrolled_vamp.training import PairData, PriorData

GENERATOR = torch.Generator().manual_seed(0)
PRIOR, NOISE = uvamp.BernoulliGaussian(0.08), 1e-4
A = torch.randn(80, 128, generator=GENERATOR).double() / 80**0.5
X = PRIOR.sample((4, 128), GENERATOR, torch.float64)


def uniform(*shape):
    return torch.rand(shape, generator=GENERATOR).double()


def measured(operator, x=X):
    """y with weights of its own for each signal, of which a tenth are 0 and hide NaN."""
    z = operator(x)
    weights = (0.2 + uniform(*z.shape)) * (uniform(*z.shape) > 0.1)
    noise = torch.randn(z.shape, dtype=z.dtype, generator=GENERATOR) * (NOISE / weights).sqrt()
    return (z + noise).where(weights > 0, torch.nan), weights


def by_hand(matrix, y, weights):
    gains, kept = weights.sqrt(), weights > 0
    return (gains * y)[..., kept], (gains[:, None] * matrix)[kept]


NETWORKS = {
    "VAMP": lambda: uvamp.VAMP(None, PRIOR, NOISE, depth=5),
    "AMP": lambda: uvamp.AMP(None, PRIOR, depth=5),
    "LASSO": lambda: uvamp.LassoVAMP(None, 0.01, depth=5),
    "self-tuning": lambda: uvamp.VAMP(None, PRIOR, depth=5, self_tuning=True),
}


@pytest.mark.filterwarnings("ignore")  # Five layers do not converge.
@pytest.mark.parametrize("name", NETWORKS)
def test_shared_weights_equal_the_problem_whitened_by_hand(name):
    net, (y, weights) = NETWORKS[name](), measured(uvamp.Dense(A))
    y = y.nan_to_num().where(weights[0] > 0, torch.nan)
    torch.testing.assert_close(net(y, A, weights=weights[0]), net(*by_hand(A, y, weights[0])))


@pytest.mark.parametrize(
    "operator",
    [
        uvamp.Dense(A),
        uvamp.Dense(A * (0.2 + uniform(128))),
        uvamp.ScrambledDCT(128, 0.6),
        uvamp.MatrixFree(lambda x: x @ A.T.to(x), shape=128, tolerance=1e-9),
    ],
    ids=["dense", "uneven columns", "orthonormal rows", "matrix-free"],
)
def test_each_signal_has_weights_of_its_own(operator):
    y, weights = measured(operator)
    matrix = operator(torch.eye(128).double()).T
    gaussian, sparse = (uvamp.VAMP(operator, p, NOISE, 20) for p in (uvamp.Gaussian(), PRIOR))
    estimates = gaussian(y, weights=weights)
    for estimate, row, own in zip(estimates, y, weights, strict=True):
        b, B = by_hand(matrix, row, own)
        exact = B.T @ torch.linalg.solve(B @ B.T + NOISE * torch.eye(len(B)), b)
        assert error_db(estimate, exact) < -60
    assert (error_db(sparse(y, weights=weights), X) < -25).all()


def test_gaps_do_not_count_as_measurements_of_the_noise():
    matrix = torch.randn(200, 10, generator=GENERATOR).double()
    y = uniform(2, 10) @ matrix.T + NOISE**0.5 * torch.randn(2, 200, generator=GENERATOR)
    y[0, ::2] = torch.nan
    result = uvamp.assess(uvamp.VAMP(matrix, uvamp.Gaussian(), depth=20, self_tuning=True), y)
    misfit = np.linalg.lstsq(matrix[1::2], y[0, 1::2])[1]
    assert float(result.noise_variance[0]) == pytest.approx(float(misfit[0]) / 90, rel=0.01)
    assert uvamp.assess(uvamp.VAMP(matrix, uvamp.Gaussian(), NOISE), y[0]).reliable
    assert result.missing.tolist() == [100, 0] and "Missing measurements: 100" in str(result)


def test_every_way_to_mark_a_gap_gives_one_result():
    operator = uvamp.ScrambledDCT(128, 0.6)
    net, (y, _) = uvamp.VAMP(operator, PRIOR, NOISE), measured(operator)
    y[3] = torch.nan
    is_kept, filled = ~y.isnan(), y.nan_to_num(9.0)
    expected = uvamp.assess(net, filled, weights=is_kept)
    assert expected.reliable.tolist() == [True, True, True, False]
    assert expected.estimate[3].isnan().all() and expected.weights.equal(is_kept.double())
    masked = np.ma.array(filled.numpy(), mask=~is_kept.numpy())
    for given in (y, masked, list(masked), pd.DataFrame(y.numpy()).astype("Float64")):
        result = uvamp.assess(net, given)
        torch.testing.assert_close(result.estimate, expected.estimate, equal_nan=True)
        assert result.missing.equal((~is_kept).sum(1))


@pytest.mark.parametrize("weights", [-torch.ones(80), torch.full((80,), torch.nan), torch.ones(79)])
def test_bad_weights_are_refused(weights):
    for call in (uvamp.VAMP(A, PRIOR, NOISE), uvamp.Reconstructor(A)):
        with pytest.raises(uvamp.InputError, match="weights"):
            call(X @ A.T, weights=weights)


def test_a_variance_for_each_measurement_is_sent_to_weights():
    net, variances = uvamp.VAMP(A, PRIOR, depth=1), torch.full((80,), NOISE)
    for call in (net, uvamp.Reconstructor(A)):
        with pytest.raises(uvamp.InputError, match="weights=1 / v"):
            call(X @ A.T, noise_variance=variances)
    with pytest.warns(UserWarning, match="weights=1 / v"):
        net(torch.zeros(80, 80), noise_variance=variances)


def test_a_likelihood_takes_gaps_and_refuses_weights_that_it_cannot_follow():
    sensor = uvamp.Quantizer(4, 0.1, NOISE)
    net, y = uvamp.VAMP(A, PRIOR, likelihood=sensor, depth=15), sensor.sample(X @ A.T, 0)
    is_kept = uniform(4, 80) > 0.1
    together = net(y.where(is_kept, 123.0), weights=is_kept)
    for estimate, row, kept in zip(together, y, is_kept, strict=True):
        assert error_db(estimate, net(row[kept], A[kept])) < -60
    with pytest.raises(uvamp.InputError, match="must be 1, or 0"):
        net(y, weights=0.5)


def test_magnitudes_under_rows_of_unequal_length():
    lengths = 10 ** (2 * uniform(200, 1))
    matrix = lengths * torch.randn(200, 30, dtype=torch.complex128, generator=GENERATOR)
    x = torch.randn(4, 30, dtype=torch.complex128, generator=GENERATOR)
    y, sensor = (x @ matrix.T).abs(), uvamp.Magnitude()
    net = uvamp.VAMP(matrix, uvamp.Gaussian(), likelihood=sensor, depth=50)
    for estimate in (net(y), uvamp.reconstruct(matrix, y, likelihood=sensor).estimate):
        assert (error_db(sensor.aligned(estimate, x), x) < -40).all()


def test_state_evolution_follows_a_product():
    gains = 0.1 + uniform(1024)
    net = uvamp.VAMP(uvamp.Diagonal(gains) @ uvamp.ScrambledDCT(2048, 0.5), PRIOR, NOISE, 6)
    x = PRIOR.sample((16, 2048), generator=2)
    y = net.operator(x) + NOISE**0.5 * torch.randn(16, 1024, generator=GENERATOR)
    predicted = uvamp.state_evolution(net, PRIOR).nmse_db[-1]
    assert abs(predicted - error_db(net(y).flatten(), x.flatten())) < 0.7


def test_training_data_has_weights():
    net, weights = uvamp.VAMP(A, PRIOR, NOISE, 2, learn=True), torch.tensor([1.0, 1e-2]).repeat(40)
    data = PriorData(prior=PRIOR, noise_variance=NOISE, weights=weights, validation_size=16)
    batch = data.draw(net, 400, torch.Generator().manual_seed(0))
    whitened = (batch.y - net.operator(batch.x)).square() * batch.weights
    for half in (whitened[:, ::2], whitened[:, 1::2]):
        assert float(half.mean()) == pytest.approx(NOISE, rel=0.05)
    x = PRIOR.sample((40, 128), generator=3)
    own = torch.arange(1.0, 41)[:, None].expand(40, 80)
    batch = PairData(signals=x, measurements=own, weights=own).draw(net, 8, torch.Generator())
    assert batch.weights.equal(batch.y)


def test_a_real_picture_stays_real_under_weights():
    picture = torch.linspace(0, 1, 32).outer(torch.linspace(1, 0.5, 32))
    operator = uvamp.MaskedFourier(uvamp.patterns.variable_density_mask((32, 32), 0.5))
    net, weights = (
        uvamp.ImageNetwork(None, uvamp.WaveletShrinkage(), depth=4),
        0.1 + uniform(32, 32),
    )
    estimate = net(operator(picture), operator, 1e-6, weights=weights)
    assert not estimate.is_complex() and error_db(estimate.flatten(), picture.flatten()) < -25
    assert net(operator(picture * (1 + 1j)), operator, 1e-6, weights=weights).is_complex()


def test_a_large_batch_with_gaps_of_its_own_simulates_only_some_of_them():
    net, sizes = uvamp.VAMP(A[:16, :20], PRIOR, NOISE, depth=2), []
    net.layers[0].register_forward_hook(lambda _, __, state: sizes.append(state.estimate.numel()))
    y = net.operator(PRIOR.sample((3, 50, 20), generator=4))
    uvamp.assess(net, y, weights=uniform(3, 50, 16) > 0.1)
    assert sizes[:2] == [150 * 20, 64 * 20]


@pytest.mark.filterwarnings("ignore")  # Two layers do not converge.
@pytest.mark.skipif(torch.__version__ < "2.13", reason="An earlier export leaves a hook behind.")
def test_a_call_with_weights_compiles_as_one_graph():
    net, (y, weights) = uvamp.VAMP(A, PRIOR, NOISE, 2), measured(uvamp.Dense(A))
    compiled = torch.compile(net, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(y, weights=weights), net(y, weights=weights))


@pytest.mark.filterwarnings("ignore:.*diverged")  # That is the run which takes the gaps for zeros.
@torch.no_grad()
def test_learned_matrices_bear_gaps_and_bad_sensors():
    net = uvamp.load("lamp")
    x = uvamp.BernoulliGaussian(0.1).sample((32, 500), generator=0)
    noise = 2e-5**0.5 * torch.randn(32, 250, generator=torch.Generator().manual_seed(0))
    weights = torch.ones(250)
    torch.testing.assert_close(net(net.operator(x), weights=weights), net(net.operator(x)))
    weights[::20], weights[10::20] = 0, 1e-4
    y = (net.operator(x) + noise / weights.sqrt()).where(weights > 0, 0)
    assert error_db(net(y, weights=weights), x).median() < -40 < -20 < error_db(net(y), x).median()


def test_lista_fills_a_gap_with_its_prediction():
    net = uvamp.LISTA(A, 0.01, depth=3)
    for weight in net.parameters():
        weight.data += torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)) / 10
    y, weights = X @ A.T, torch.ones(80).double()
    torch.testing.assert_close(net(y, weights=weights), net(y))
    weights[:8] = 0
    torch.testing.assert_close(net(y + 1 - weights, weights=weights), net(y, weights=weights))
