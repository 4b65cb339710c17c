"""How ``reconstruct`` treats units, batches, types and options."""

import numpy as np
import pytest
import scipy.fft
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import unrolled_vamp as uvamp
from benchmarks.hard_problems import Problem, decibels, gaussian, nmse

A, X, Y = Problem(lambda rng: gaussian(rng, 120, 200)).draw(6)
RECOVER = uvamp.Reconstructor(A)
PLAIN = RECOVER(Y)


def same(estimate, expected, tolerance=1e-5):
    return np.max(nmse(np.asarray(estimate, complex), np.asarray(expected, complex))) < tolerance**2


@settings(max_examples=8)
@given(st.sampled_from([1e-6, 1e-25, 3.7, 1e25]), st.sampled_from([1.0, 1e-8, 1e8]))
def test_units_do_not_matter(y_unit, matrix_unit):
    result = uvamp.reconstruct(A * np.float32(matrix_unit), Y * np.float32(y_unit))
    assert same(result.estimate.double() * matrix_unit / y_unit, PLAIN.estimate)
    assert torch.allclose(result.predicted_nmse, PLAIN.predicted_nmse, rtol=1e-2)


def test_coefficients_scale_inversely_with_their_columns():
    scales = np.geomspace(1e-3, 1e3, 200, dtype=np.float32)
    assert same(uvamp.reconstruct(A * scales, Y).estimate.numpy() * scales, PLAIN.estimate)


@pytest.mark.parametrize("batch", [(), (0,), (1,), (2,), (120,), (200,), (2, 3)])
def test_any_batch_equals_a_loop_and_leaves_arguments_alone(batch):
    rows = np.arange(int(np.prod(batch))).reshape(batch) % len(Y)
    y = torch.tensor(Y[rows])
    result = RECOVER(y)
    assert result.estimate.shape == (*batch, 200) and result.reliable.shape == batch
    assert np.shape(result.reason) == batch
    assert np.array_equal(y, Y[rows])
    assert rows.size == 0 or same(result.estimate, PLAIN.estimate.numpy()[rows])


def test_chunks_do_not_change_results():
    recover = uvamp.Reconstructor(A)
    recover._method.chunk_size = 4
    assert same(recover(Y).estimate, PLAIN.estimate)


def test_odd_signals_leave_their_neighbours_alone():
    y = np.concatenate([np.zeros_like(Y[:1]), np.ones_like(Y[:1]), Y[:2], Y])
    y[2], y[3, 0] = np.nan, np.inf
    result = RECOVER(y)
    assert same(result.estimate[4:], PLAIN.estimate)
    assert result.reliable.tolist() == [True, False, False, False] + [True] * len(Y)
    assert not result.estimate[0].any() and result.predicted_nmse[0] == 0
    assert result.estimate[1].isfinite().all() and RECOVER(y[1]).estimate.isfinite().all()
    assert result.estimate[2:4].isnan().all() and "NaN" in result.reason[2]
    assert "3 of 10 signals unreliable" in str(result)


def test_each_signal_stops_by_itself():
    assert len(PLAIN.iterations.unique()) > 1 and PLAIN.iterations.max() < 40


@pytest.mark.parametrize("complex_matrix", [False, True])
def test_complex_signals(complex_matrix):
    rng = np.random.default_rng(2)
    matrix = A + 1j * gaussian(rng, 120, 200) if complex_matrix else A
    x = X * np.exp(2j * np.pi * rng.random(X.shape))
    noise = 0.01 * (rng.standard_normal(Y.shape) + 1j * rng.standard_normal(Y.shape))
    result = uvamp.reconstruct(matrix, x @ matrix.T + noise)
    assert result.estimate.dtype == torch.complex128 and result.reliable.all()
    assert decibels(nmse(result.estimate, x).mean()) < -34
    assert result.noise_variance.mean() == pytest.approx(2e-4, rel=0.15)
    lower, upper = (end.imag.numpy() for end in result.interval())
    assert ((lower <= x.imag) & (x.imag <= upper)).mean() == pytest.approx(0.95, abs=0.03)


def test_a_complex_matrix_with_a_real_y_keeps_both_parts():
    assert same(uvamp.reconstruct(1j * A, Y).estimate, -1j * PLAIN.estimate, 5e-3)


@pytest.mark.parametrize(
    "convert", [np.asarray, np.int8, torch.tensor, scipy.sparse.csr_array, uvamp.Dense]
)
def test_any_kind_of_matrix_gives_the_precision_of_y(convert):
    result = uvamp.reconstruct(convert(A > 0), np.float32(X @ (A > 0).T))
    assert result.estimate.dtype == result.variance.dtype == torch.float32
    assert same(result.estimate, X, 1e-4)


@pytest.mark.parametrize("shape", [(1, 1), (1, 4), (4, 1), (2, 2), (3, 7)])
@pytest.mark.filterwarnings("ignore:Columns")
def test_tiny_matrices_stay_finite(shape):
    matrix = gaussian(np.random.default_rng(0), *shape)
    result = uvamp.reconstruct(matrix, matrix[:, 0])
    assert result.estimate.isfinite().all() and result.predicted_nmse.isfinite()


def test_a_small_invertible_system_is_solved():
    assert same(uvamp.reconstruct([[2.0, 1], [1, 3]], [3.0, 4]).estimate, [1, 1], 1e-3)


@pytest.mark.parametrize("basis", ["DCT", scipy.fft.idct(np.eye(200), axis=0)])
def test_a_named_or_given_basis(basis):
    x = scipy.fft.idct(X * (np.arange(200) > 0), norm="ortho")
    result = uvamp.reconstruct(A, x @ A.T + 1e-3 * np.sin(np.arange(120) ** 2), basis=basis)
    error = nmse(result.estimate, x).mean()
    assert decibels(error) < -55 and abs(decibels(result.predicted_nmse.mean().item() / error)) < 2


def test_steps_of_any_length_are_sparse_in_the_haar_basis():
    x = np.repeat([1.0, -2.0, 0.5], [37, 100, 63])
    assert same(uvamp.reconstruct(A, A @ x, basis="haar").estimate, x)


def test_an_operator_on_pictures_in_a_basis():
    x = torch.zeros(16, 16)
    x[4:12, 8:] = 1
    operator = uvamp.ScrambledDCT((16, 16), 0.5, seed=0)
    result = uvamp.reconstruct(operator, operator(x), basis="haar")
    assert torch.allclose(result.estimate, x, atol=1e-4) and result.reliable


def test_a_mixture_prior_recovers_binary_signals_that_are_too_dense_for_a_sparse_one():
    A, x, y = Problem(signals=lambda rng, shape: 1.0 * (rng.random(shape) < 0.25)).draw(3)
    sparse, mixture = (
        decibels(nmse(uvamp.reconstruct(A, y, prior=prior).estimate, x).mean())
        for prior in ("sparse", "mixture")
    )
    assert mixture < -35 and sparse > -10


@pytest.mark.parametrize("prior", ["auto", uvamp.BernoulliGaussian(0.1)])
def test_a_given_noise_variance_is_believed(prior):
    """The true variance is 0.01. Told 0, the answer is least squares, with its error admitted."""
    rng = np.random.default_rng(0)
    matrix, x = rng.standard_normal((400, 20)), 5.0 * (np.arange(20) < 4)
    y = matrix @ x + 0.1 * rng.standard_normal(400)
    exact, loud = (uvamp.reconstruct(matrix, y, prior=prior, noise_variance=v) for v in (0, 1))
    assert (exact.noise_variance, loud.noise_variance) == (0, 1)
    assert same(exact.estimate, np.linalg.lstsq(matrix, y)[0])
    assert exact.variance.sum() > 0.5 * 20 * 0.01 / 400
    assert loud.variance[:4].mean() == pytest.approx(1 / 400, rel=0.15)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: uvamp.reconstruct(A * np.nan, Y), "matrix A holds nan"),
        (lambda: uvamp.reconstruct(0 * A, Y), "all zero"),
        (lambda: uvamp.reconstruct(A, Y.T), r"pass y\.T"),
        (lambda: uvamp.reconstruct(A, Y, noise_variance=-1), "noise_variance"),
        (lambda: uvamp.reconstruct(A, Y, prior="laplace"), "auto, sparse, mixture"),
        (lambda: uvamp.reconstruct(A, Y, basis="bior2.2"), "orthogonal wavelet"),
        (lambda: uvamp.reconstruct(A, Y, basis=np.eye(3)), "needs 200 rows"),
        (lambda: uvamp.reconstruct(scipy.sparse.coo_array((10**9, 10**9)), Y), "limit"),
        (lambda: PLAIN.interval(95), "level"),
    ],
)
def test_bad_arguments_name_the_cause(call, message):
    with pytest.raises(uvamp.InputError, match=message):
        call()


def test_an_operator_for_real_signals_counts_each_sample_twice():
    x = uvamp.BernoulliGaussian(0.08).sample(128, 0, torch.float64)
    mask = torch.cat([torch.zeros(1), uvamp.patterns.random_mask(63, 0.35), torch.zeros(64)])
    operator = uvamp.MaskedFourier(mask, real=True)
    result = uvamp.reconstruct(operator, operator(x))
    assert not result.estimate.is_complex() and result.reliable
    assert (result.estimate - x).norm() < 1e-5 * x.norm()


def test_a_recording_that_is_only_sampled_is_not_vouched_for(shared_data):
    x = np.load(shared_data / "ecg/test-signals.npy")[:40].astype(float)
    A = np.eye(256)[np.random.default_rng(0).choice(256, 64, replace=False)]
    result = uvamp.reconstruct(A, x @ A.T, basis="dct")
    failed = np.square(result.estimate.numpy() - x).sum(1) > 0.1 * np.square(x).sum(1)
    assert failed.any() and not result.reliable[failed].any()


def test_outcomes_near_separation_count_the_error_in_the_size_of_x():
    rng = np.random.default_rng(0)
    A, x = rng.standard_normal((800, 10)), rng.standard_normal((16, 10))
    x *= 8 / np.linalg.norm(x, axis=1, keepdims=True)
    result = uvamp.reconstruct(
        A, rng.logistic(size=(16, 800)) < x @ A.T, likelihood=uvamp.Logistic()
    )
    assert (
        abs(decibels(result.predicted_nmse.nanmean().item() / nmse(result.estimate, x).mean()))
        < 2.5
    )


GIVEN = [uvamp.BernoulliGaussian(0.1), uvamp.GaussianMixture([0.9, 0.1], [0, 0], [0, 1])]


@pytest.mark.parametrize("prior", GIVEN)
def test_a_prior_object_gives_inclusions_and_intervals_of_its_own(prior):
    result = uvamp.Reconstructor(A, prior=prior)(Y)
    assert torch.equal(result.estimate, uvamp.reconstruct(A, Y, prior=prior).estimate)
    assert result.inclusion[abs(X) > 0.1].min() > 0.99 and result.inclusion[X == 0].mean() < 0.01
    scores = (result.unbiased.numpy() - X) / result.standard_error.numpy()
    assert scores[X == 0].std() == pytest.approx(1, abs=0.1)
    assert not result.undetermined.any()


def test_a_prior_object_names_the_columns_that_y_cannot_determine():
    matrix = np.column_stack([A, 0 * A[:, 0], -2 * A[:, 3]])
    with pytest.warns(UserWarning, match="Columns 3, 200, 201"):
        result = uvamp.reconstruct(matrix, Y, prior=GIVEN[0])
    assert (result.standard_error.isinf() == result.undetermined).all()
    assert (result.inclusion.isnan() == result.undetermined).all()


def test_what_is_not_known_is_left_empty():
    walks = torch.randn(200, 16, generator=torch.manual_seed(0)).cumsum(1)
    prior = uvamp.learn_prior(walks, steps=2, progress=False)
    result = uvamp.reconstruct(A[:8, :16], walks[:2].numpy() @ A[:8, :16].T, prior=prior)
    for field in result.inclusion, result.unbiased, result.standard_error:
        assert field.shape == result.estimate.shape and field.isnan().all()
    assert torch.allclose(
        result.interval()[1], result.estimate + 1.96 * result.variance.sqrt(), 1e-3, 1e-3
    )
    large = uvamp.ScrambledDCT((8192,), 0.5)
    result = uvamp.reconstruct(large, large(GIVEN[0].sample(8192, 0)), prior=GIVEN[0])
    assert result.undetermined is None and "0 of 1" in str(result)


@pytest.mark.parametrize("prior", ["auto", GIVEN[0]])
@pytest.mark.parametrize("likelihood", [None, uvamp.Logistic()])
def test_an_empty_batch_gives_empty_fields(prior, likelihood):
    result = uvamp.reconstruct(A, Y[:0], prior=prior, likelihood=likelihood)
    for field in result.estimate, result.inclusion, *result.interval():
        assert field.shape == (0, 200)
    assert result.reliable.shape == result.noise_variance.shape == (0,)


@pytest.mark.parametrize("prior", ["auto", GIVEN[0]])
def test_autocast_changes_nothing(prior):
    expected = uvamp.reconstruct(A, Y, prior=prior)
    with torch.autocast("cpu"):
        found = uvamp.reconstruct(A, Y, prior=prior)
        for name in "estimate", "variance", "inclusion", "standard_error":
            assert torch.equal(getattr(found, name), getattr(expected, name))


@pytest.mark.parametrize("prior", ["auto", GIVEN[0]])
def test_a_masked_matrix_is_refused(prior):
    with pytest.raises(uvamp.InputError, match="masked"):
        uvamp.reconstruct(np.ma.masked_greater(A, 0.2), Y, prior=prior)
