"""The residual names the cause of a failure, and clean data keeps its verdicts."""

import numpy as np
import pytest
import torch
from scipy import linalg, signal

import unrolled_vamp as uvamp
from unrolled_vamp import Verdict
from unrolled_vamp.evaluation.residual import _p_values

CAUSES = Verdict.OUTLIERS, Verdict.UNEVEN_NOISE, Verdict.CORRELATED_NOISE, Verdict.WRONG_OPERATOR
NOISE = 1e-4


def spikes(rng, count, length, density=0.1):
    return rng.normal(size=(count, length)) * (rng.random((count, length)) < density)


def problem(rows=200, columns=400, count=12, density=0.1):
    """A generator, a Gaussian matrix for which A x has unit power, x, and y under weak noise."""
    rng = np.random.default_rng(0)
    A = rng.normal(size=(rows, columns)) / (density * columns) ** 0.5
    x = spikes(rng, count, columns, density)
    return rng, A, x, x @ A.T + NOISE**0.5 * rng.normal(size=(count, rows))


def outliers(rng, shape):
    noise = np.zeros(shape)
    noise[..., :5] = 4 * rng.choice([-1, 1], size=(*shape[:-1], 5))
    return rng.permuted(noise, axis=-1)


def deviations(rows):
    return np.random.default_rng(1).permutation(np.logspace(-2, 0, rows))


def uneven(rng, shape):
    return deviations(shape[-1]) * rng.normal(size=shape)


def drift(rng, shape):
    return signal.lfilter([0.08], [1, -0.98], rng.normal(size=shape))


def hum(rng, shape):
    return 0.6 * np.sin(0.7 * np.arange(shape[-1]) + rng.uniform(0, 6, (*shape[:-1], 1)))


def names_a_cause(result):
    return np.isin(result.verdict, CAUSES)


def nmse_db(estimate, x):
    return 10 * np.log10(np.sum(abs(np.asarray(estimate) - x) ** 2) / np.sum(abs(x) ** 2))


def self_tuned(A, y):
    """As reconstruct, but without its search for outliers."""
    return uvamp.assess(uvamp.VAMP(A, uvamp.BernoulliGaussian(), depth=40, self_tuning=True), y)


METHODS = {
    "reconstruct": lambda A, y: uvamp.reconstruct(A, y),
    "told the noise": lambda A, y: uvamp.reconstruct(A, y, noise_variance=NOISE),
    "assess": lambda A, y: uvamp.assess(uvamp.VAMP(A, uvamp.BernoulliGaussian(0.1), NOISE), y),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (outliers, Verdict.OUTLIERS),
        (uneven, Verdict.UNEVEN_NOISE),
        (drift, Verdict.CORRELATED_NOISE),
        (hum, Verdict.CORRELATED_NOISE),
    ],
)
def test_each_kind_of_noise_is_named(method, fault, cause):
    rng, A, _, y = problem()
    result = METHODS[method](A, y + fault(rng, y.shape))
    if method == "assess" or cause == Verdict.CORRELATED_NOISE:
        assert (result.verdict == cause).all()
    else:  # reconstruct mends these two.
        assert result.set_aside.all() and result.reliable.all()


@pytest.mark.parametrize(
    ("fault", "cause"), [(outliers, Verdict.OUTLIERS), (hum, Verdict.CORRELATED_NOISE)]
)
def test_one_spoiled_signal_is_named_alone_and_does_not_taint_its_batch(fault, cause):
    rng, A, _, y = problem()
    y += 0.3 * rng.normal(size=y.shape)
    y[0] += 1.5 * fault(rng, y[0].shape)
    result = self_tuned(A, y)
    assert result.verdict[0] == self_tuned(A, y[0]).verdict == cause
    assert not result.reliable.any() and not names_a_cause(result)[1:].any()


def test_the_advice_mends_each_kind_of_noise():
    rng, A, x, y = problem(count=4)
    spoiled = y + outliers(rng, y.shape)
    robust = uvamp.reconstruct(A, spoiled, likelihood=uvamp.Outliers(0.05, 0.3, 0.3))
    assert robust.reliable.all() and nmse_db(robust.estimate, x) < -30
    covariances = np.diag(deviations(200) ** 2), 0.16 * linalg.toeplitz(0.98 ** np.arange(200))
    for covariance in covariances:
        factor = np.linalg.cholesky(covariance + NOISE * np.eye(200))
        spoiled = x @ A.T + rng.normal(size=y.shape) @ factor.T
        white = uvamp.reconstruct(np.linalg.solve(factor, A), np.linalg.solve(factor, spoiled.T).T)
        assert white.reliable.all()
        assert nmse_db(white.estimate, x) < nmse_db(self_tuned(A, spoiled).estimate, x) - 6


@pytest.mark.parametrize("method", ["told the noise", "assess"])
def test_measurements_that_no_signal_explains_suggest_a_wrong_operator(method):
    _, A, _, y = problem(200, 80, count=1)
    assert METHODS[method](A[::-1].copy(), y[0]).verdict == Verdict.WRONG_OPERATOR


def test_a_batch_shows_a_wrong_matrix_that_one_signal_cannot():
    rng, A, _, y = problem(count=60)
    wrong = A + 0.3 * A.std() * rng.normal(size=A.shape)
    result = uvamp.reconstruct(wrong, y, prior="sparse")
    assert (result.verdict == Verdict.WRONG_OPERATOR).all()
    assert not names_a_cause(uvamp.reconstruct(wrong, y[0], prior="sparse"))


def test_a_fault_needs_a_tenfold_margin_to_stay_reliable():
    rng, A, _, y = problem(300, 100, density=0.3)
    spoiled = outliers(rng, y.shape)
    faint, strong = (self_tuned(A, y + size * spoiled) for size in (0.1, 0.5))
    assert faint.reliable.all()
    assert (strong.predicted_nmse < 0.03).all() and (strong.verdict == Verdict.OUTLIERS).all()


def test_masked_complex_measurements_in_a_batch_of_several_axes():
    rng = np.random.default_rng(0)
    is_measured = rng.random((20, 20)) < 0.5
    operator = uvamp.MaskedFourier(is_measured)
    x = torch.tensor(spikes(rng, 6, 400, 0.05) + 0j).reshape(2, 3, 20, 20)
    y = operator(x) + 0.1 * torch.tensor(rng.normal(size=(*x.shape, 2)) @ [1, 1j])
    y[..., torch.tensor(~is_measured)] = 1e3  # These are no measurements, so no outliers.
    y[0, 1].view(-1)[np.flatnonzero(is_measured)[::70]] += 3j
    y[1, 2] = torch.inf
    net = uvamp.VAMP(operator, uvamp.BernoulliGaussian(), depth=20, self_tuning=True)
    result = uvamp.assess(net, y)
    assert names_a_cause(result).tolist() == [[False, True, False], [False] * 3]
    assert result.verdict[0, 1] == Verdict.OUTLIERS and result.verdict[1, 2] == Verdict.NOT_FINITE


def test_outliers_among_the_samples_of_a_heartbeat_are_named():
    rng, prior = np.random.default_rng(0), uvamp.load("ecg").denoiser
    A = np.eye(256, dtype=np.float32)[::2]
    y = prior.sample(4, generator=0).numpy() @ A.T + NOISE**0.5 * rng.normal(size=(4, 128))
    assert not names_a_cause(uvamp.reconstruct(A, np.float32(y), prior=prior)).any()
    spoiled = np.float32(y + y.std() * outliers(rng, y.shape))
    net = uvamp.VAMP(A, prior, self_tuning=True)
    assert (uvamp.assess(net, spoiled).verdict == Verdict.OUTLIERS).all()


def test_weights_that_describe_the_noise_leave_no_cause_though_each_signal_has_gaps():
    rng, A, _, y = problem(count=6)
    y += 0.3 * rng.normal(size=y.shape) + uneven(rng, y.shape)
    is_kept = rng.random(y.shape) < 0.8
    net = uvamp.VAMP(A, uvamp.BernoulliGaussian(), depth=20, self_tuning=True)
    y[0] += 2 * outliers(rng, y[0].shape)
    result = uvamp.assess(net, y, weights=is_kept / (0.3**2 + deviations(200) ** 2))
    assert result.verdict[0] == Verdict.OUTLIERS
    assert not result.reliable.any() and not names_a_cause(result)[1:].any()


def structured(name, rng, length=96):
    gaussian = rng.normal(size=(length // 2, length)) / 7
    return {
        "gaussian": gaussian,
        "uneven rows": gaussian * np.logspace(-1, 1, length // 2)[:, None],
        "mask": np.eye(length)[rng.random(length) < 0.6],
        "blur": linalg.toeplitz(np.exp(-(np.arange(length) ** 2) / 8)) / 5,
        "low frequencies": linalg.dft(length, "sqrtn")[:40],
    }[name]


@pytest.mark.filterwarnings("ignore:.*column")
@pytest.mark.parametrize("name", ["gaussian", "uneven rows", "mask", "blur", "low frequencies"])
@pytest.mark.parametrize(("density", "snr"), [(0.6, 1e4), (0.1, 5.0)])
def test_signals_that_are_only_too_dense_or_too_noisy_keep_their_verdicts(name, density, snr):
    rng = np.random.default_rng(0)
    A = structured(name, rng)
    z = torch.tensor(spikes(rng, 16, 96, density) @ A.T)
    noise = float(z.abs().square().mean()) / snr
    y = z + noise**0.5 * torch.randn(z.shape, dtype=z.dtype, generator=torch.manual_seed(0))
    net = uvamp.VAMP(A, uvamp.BernoulliGaussian(density), noise)
    for result in uvamp.assess(net, y), uvamp.reconstruct(A, y, prior="sparse"):
        assert not result.reliable.all() and not names_a_cause(result).any()


def test_copies_of_one_signal_are_no_more_evidence_than_the_signal():
    rng, A, _, y = problem(100, 200, count=2)
    y = np.tile(y + 0.4 * rng.normal(size=y.shape), (20, 1))
    result = uvamp.reconstruct(A, y, prior="sparse")
    assert not result.reliable.any() and not names_a_cause(result).any()


@pytest.mark.parametrize("length", [5, 40, 300])
@pytest.mark.parametrize("is_bound", [False, True])
def test_p_values_are_valid_for_white_noise(length, is_bound):
    noise = torch.randn(4000, length, dtype=torch.float64, generator=torch.manual_seed(0))
    chances = _p_values(noise, noise.square().mean(1, keepdim=True) if is_bound else None)
    assert (chances < 0.01).double().mean(1).max() < 0.02 and chances.min() > 1e-5
