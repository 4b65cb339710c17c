"""Error bars and verdicts under operators that do not mix, against true errors and closed forms."""

import numpy as np
import pytest
import scipy.fft
import torch

import unrolled_vamp as uvamp
from tests.problems import draw, error_db
from tests.reference.mixtures import random_mixture
from unrolled_vamp.evaluation.calibration import calibrate

SPARSE = uvamp.BernoulliGaussian(0.1)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def share_in_band(result, x, where=slice(None)):
    return float(
        ((result.estimate - x).abs() < 1.96 * result.variance.sqrt())[:, where].float().mean()
    )


def count_runs(net, least=1):
    """A list that grows with each run on at least so many signals."""
    calls = []
    net.layers[0].register_forward_hook(
        lambda _, given, __: calls.extend([1] * (len(given[1].y) >= least))
    )
    return calls


def test_true_variances_are_left_exactly_as_they_are():
    variance = normal(64, 200, seed=1).exp()
    x = normal(64, 200, seed=2)
    found = calibrate(x, x + variance.sqrt() * normal(64, 200), variance, is_smooth=False)
    torch.testing.assert_close(found.corrected(variance, 1), variance)


def test_each_entry_gets_its_own_factor():
    truth = torch.ones(200).index_fill(0, torch.arange(50, 70), 100.0)
    x, claim = 1e3 * normal(64, 200, seed=2), torch.ones(64, 200)
    found = calibrate(x, x + truth.sqrt() * normal(64, 200), claim, is_smooth=False)
    assert (found.factor / truth).log().abs().quantile(0.95) < 0.5
    assert found.cutoff == torch.inf


def test_an_error_that_ignores_the_claim_is_predicted_whatever_the_claim():
    x, claim = 1e3 * normal(64, 200, seed=2), 1e-3 * normal(64, 1, seed=1).exp().expand(64, 200)
    found = calibrate(x, x + normal(64, 200), claim, is_smooth=False)
    predicted = found.corrected(torch.tensor([[1e-5], [1e-3]]).expand(2, 200), 1).mean(1)
    assert (predicted.log().abs() < 0.5).all()


def test_one_silent_failure_sets_the_cutoff_and_widens_no_band():
    x, claim = normal(64, 200, seed=2), torch.full((64, 200), 1e-4)
    estimate = x + 0.01 * normal(64, 200)
    estimate[7] = normal(200, seed=3)
    found = calibrate(x, estimate, claim, is_smooth=False)
    assert found.factor == 1 and found.cutoff == pytest.approx(1e-4, rel=0.3)


def test_failures_that_their_claims_foretell_set_no_cutoff():
    x = normal(64, 200, seed=2)
    found = calibrate(x, x + 0.7 * normal(64, 200), torch.full_like(x, 0.49), is_smooth=False)
    assert found.cutoff == torch.inf


def test_unmeasured_entries_get_the_priors_variance():
    operator = uvamp.Mask(torch.arange(200) >= 20)
    x = SPARSE.sample((100, 200), 0)
    result = uvamp.assess(uvamp.VAMP(operator, SPARSE, 1e-4), operator(x) + 0.01 * normal(100, 200))
    assert 0.05 < result.variance[:, :20].mean() < 0.2 and result.variance[:, 20:].mean() < 1e-3
    assert not (result.reliable & (error_db(result.estimate, x) > -10)).any()
    assert (result.verdict == uvamp.Verdict.UNMEASURED).any()


def test_fourier_samples_of_sparse_signals_are_trusted():
    operator = uvamp.MaskedFourier(uvamp.patterns.random_mask(200, 0.6))
    x = SPARSE.sample((3, 200), 0, torch.complex64)
    assert uvamp.assess(uvamp.VAMP(operator, SPARSE, 1e-4), operator(x)).reliable.all()


@pytest.mark.parametrize("self_tuning", [False, True])
def test_a_matrix_with_two_entries_a_column_vouches_for_no_failure(self_tuning):
    rng, A = np.random.default_rng(0), np.zeros((200, 400), np.float32)
    for _ in range(2):
        A[rng.integers(200, size=400), np.arange(400)] = rng.normal(size=400)
    x = SPARSE.sample((20, 400), 0)
    net = uvamp.VAMP(A, SPARSE, 1e-5, 30, damping=0.5, self_tuning=self_tuning)
    result = uvamp.assess(net, x @ torch.from_numpy(A).T + 1e-5**0.5 * normal(20, 200))
    failed = error_db(result.estimate, x) > -10
    assert failed.sum() >= 10 and not result.reliable[failed].any()


@pytest.mark.parametrize("sensor", [uvamp.Clipping(0.05), uvamp.Quantizer(4, 8.0)])
def test_reconstruct_vouches_for_no_failure_of_a_sensor_that_shows_only_signs(sensor):
    A, x = normal(160, 80) / 3, SPARSE.sample((5, 80), 2)
    result = uvamp.reconstruct(A, sensor.sample(x @ A.T, 0), likelihood=sensor)
    failed = error_db(result.estimate, x) > -10
    assert failed.any() and not result.reliable[failed].any()


def test_a_learned_prior_widens_its_band_in_a_gap_and_doubts_transform_rows():
    prior = uvamp.load("ecg").denoiser
    x, is_lost = prior.sample(40, 5), (torch.arange(256) - 60).abs() < 12
    A = torch.eye(256)[~is_lost]
    result = uvamp.assess(uvamp.VAMP(A, prior, 1e-4), x @ A.T + 0.01 * normal(40, len(A)))
    assert 0.85 < share_in_band(result, x, is_lost) < 0.99 and share_in_band(result, x) > 0.9
    A = torch.tensor(scipy.fft.dct(np.eye(256), norm="ortho", axis=0)[1::3]).float()
    result = uvamp.assess(uvamp.VAMP(A, prior, 1e-4), x[:8] @ A.T)
    assert not result.reliable.any()


def test_results_repeat_and_only_the_first_call_simulates():
    A, _, y = draw(uvamp.IIDGaussian(40, 80), count=4)
    A[:, :5] = 0
    net, twin = (uvamp.VAMP(A, SPARSE, 1e-4, learn=True) for _ in range(2))
    calls, first = count_runs(net, least=len(y) + 1), uvamp.assess(net, y)
    torch.manual_seed(1)
    assert torch.equal(uvamp.assess(twin, y).variance, first.variance) and len(calls) == 1
    uvamp.assess(net, y[1:])
    assert len(calls) == 1
    with torch.no_grad():
        net.layers[1].lmmse.noise.theta.add_(0.1)
    uvamp.assess(net, y)
    assert len(calls) == 2


def test_a_random_ensemble_needs_no_simulation():
    net = uvamp.VAMP(uvamp.IIDGaussian(40, 80), SPARSE, 1e-4)
    calls = count_runs(net)
    uvamp.assess(net, net.operator(SPARSE.sample((4, 80), 0)))
    assert len(calls) == 1


def test_a_matrix_for_each_signal_is_simulated_too():
    A = normal(3, 60, 80) / 8 * (torch.arange(80) >= 16)
    x = uvamp.Gaussian().sample((3, 80), 0) * (SPARSE.sample((3, 80), 1) != 0)
    result = uvamp.assess(uvamp.VAMP(None, SPARSE, 1e-4), (A @ x[..., None])[..., 0], A)
    assert result.variance[:, :16].mean() > 100 * result.variance[:, 16:].mean()


@pytest.mark.parametrize("is_complex", [False, True])
def test_a_mixture_draws_signals_with_its_own_moments(is_complex):
    mixture = uvamp.VectorMixture.from_covariances(*random_mixture(6, 3, is_complex), rank=2)
    x = uvamp.LearnedPrior(mixture).sample(40_000, 0)
    weights, means = mixture.weights.value.to(x.dtype), mixture.means.value.to(x.dtype)
    within = mixture.covariances_times(torch.eye(6, dtype=x.dtype))
    second = torch.einsum("k,kij->ij", weights, within + means[:, :, None] * means[:, None].conj())
    assert (x.T @ x.conj() / len(x) - second).norm() < 0.03 * second.norm()
    assert torch.equal(x, uvamp.LearnedPrior(mixture).sample(40_000, 0))


def test_a_plain_function_gets_each_entrys_variance_from_its_derivative():
    message = uvamp.Message(3 * normal(2, 500), torch.full((2, 1), 0.01))
    variance = uvamp.ModuleDenoiser(torch.tanh).posterior(message).variance
    derivative = 1 - torch.tanh(message.value) ** 2
    expected = 0.01 * (0.9 * derivative + 0.1 * derivative.mean(1, keepdim=True))
    torch.testing.assert_close(variance, expected, atol=3e-4, rtol=0)


def test_a_pictures_verdict_does_not_follow_its_brightness():
    operator = uvamp.Mask(normal(24, 24) > 0)
    net, smooth = uvamp.load("image"), torch.linspace(0, 1, 24).expand(24, 24)
    for x, is_reliable in ((smooth, True), (0.1 * normal(24, 24, seed=1), False)):
        y = operator(torch.stack([x - x.mean(), x + 5]))
        assert uvamp.assess(net, y, operator, 1e-6).reliable.tolist() == [is_reliable] * 2
