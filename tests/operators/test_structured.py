"""Fast operators against SciPy, PyWavelets and dense algebra."""

import numpy as np
import pytest
import pywt
import scipy.fft
import scipy.linalg
import scipy.ndimage
import torch
from hypothesis import given
from hypothesis import strategies as st

import unrolled_vamp as uvamp
from unrolled_vamp.operators.transforms import fast as transforms
from unrolled_vamp.operators.transforms import patterns

rng = np.random.default_rng(0)
MASK = rng.random((6, 7)) < 0.5
shapes = st.lists(st.integers(1, 9), min_size=1, max_size=3).map(tuple)


def normal(*shape):
    return torch.from_numpy(np.random.default_rng(shape).standard_normal(shape))


@given(shapes)
def test_dct_equals_scipys(shape):
    x, axes = normal(2, *shape), range(1, len(shape) + 1)
    expected = torch.from_numpy(scipy.fft.dctn(x.numpy(), axes=axes, norm="ortho"))
    torch.testing.assert_close(transforms.dct(x, len(shape)), expected)
    torch.testing.assert_close(transforms.inverse_dct(expected, len(shape)), x)


def test_hadamard_equals_scipys():
    x = normal(4, 8)
    expected = scipy.linalg.hadamard(32) @ x.flatten().numpy() / 32**0.5
    np.testing.assert_allclose(transforms.hadamard(x, 2).flatten(), expected, atol=1e-12)


@pytest.mark.parametrize("wavelet", ["haar", "db4", "coif1"])
def test_wavelets_equal_pywavelets(wavelet):
    x = normal(32, 64)
    expected, _ = pywt.coeffs_to_array(pywt.wavedec2(x.numpy(), wavelet, "periodization", 2))
    np.testing.assert_allclose(
        uvamp.WaveletBasis(x.shape, wavelet, 2).adjoint(x), expected, atol=1e-10
    )


@given(shapes)
def test_wavelets_are_orthonormal_at_any_size(shape):
    basis, x = uvamp.WaveletBasis(shape, "db2"), normal(*shape)
    torch.testing.assert_close(basis(basis.adjoint(x)), x)
    torch.testing.assert_close(basis(x).norm(), x.norm())


def test_subbands_are_those_of_pywavelets():
    field = normal(16, 32)
    _, (coarse, *levels) = pywt.coeffs_to_array(pywt.wavedec2(field.numpy(), "haar", level=3))
    means = uvamp.WaveletBasis(field.shape, "haar", 3).subbands.mean(field)
    for band in [coarse, *(band for level in levels for band in level.values())]:
        assert torch.allclose(means[band], field[band].mean())


@pytest.mark.parametrize("size", [(3, 5), (4, 2), (6, 7)])
def test_convolution_equals_scipys(size):
    x, kernel = normal(6, 7), normal(*size)
    expected = scipy.ndimage.convolve(x.numpy(), kernel.numpy(), mode="wrap")
    np.testing.assert_allclose(uvamp.Convolution(kernel, x.shape)(x), expected, atol=1e-10)


def test_fourier_samples_equal_numpys():
    x = normal(6, 7)
    expected = MASK * np.fft.fft2(x.numpy(), norm="ortho")
    np.testing.assert_allclose(uvamp.MaskedFourier(MASK)(x), expected, atol=1e-12)


def test_blocks_are_padded_and_taken_row_by_row():
    x, matrix = normal(7, 8), normal(4, 9)
    padded = np.pad(x.numpy(), ((0, 2), (0, 1)))
    blocks = [padded[i : i + 3, j : j + 3].ravel() for i in (0, 3, 6) for j in (0, 3, 6)]
    np.testing.assert_allclose(uvamp.Blockwise(matrix, 3, (7, 8))(x), blocks @ matrix.numpy().T)


def dense_solve(operator, message, y, noise):
    """The LMMSE mean and the diagonal of its Jacobian."""
    units = torch.eye(operator.columns, dtype=message.value.dtype)
    matrix = operator(units.reshape(-1, *operator.input_shape)).flatten(1).T
    gram, back = matrix.mH @ matrix / noise, matrix.mH @ y.flatten() / noise
    if operator.real_signals:
        gram, back = 2 * gram.real, 2 * back.real
    precision = 1 / message.variance.expand(operator.input_shape).flatten()
    covariance = torch.linalg.inv(gram + precision.diag())
    mean = covariance @ (back + precision * message.value.flatten())
    slope = covariance.diag().real * precision
    return mean.reshape(operator.input_shape), slope.reshape(operator.input_shape)


@pytest.mark.parametrize(
    "operator",
    [
        uvamp.ScrambledDCT((6, 7), 0.4),
        uvamp.ScrambledHadamard(16, 0.5),
        uvamp.Blockwise(normal(4, 9), 3, (7, 8)),
        uvamp.Blockwise(normal(2, 4), 4, 10),
        uvamp.Blockwise([[0.0, 0, 0, 1]], 2, (3, 3)),
        uvamp.MaskedFourier(MASK),
        uvamp.MaskedFourier(MASK, real=True),
        uvamp.Convolution(normal(3, 4), (6, 7)),
        uvamp.Convolution(normal(3) + 1j, 9),
        uvamp.Mask(MASK),
        uvamp.InBasis(uvamp.MaskedFourier(MASK, real=True), uvamp.WaveletBasis((6, 7), "db2")),
        uvamp.InBasis(normal(5, 8), uvamp.DCTBasis(8)),
    ],
    ids=lambda operator: type(operator).__name__,
)
def test_solve_equals_a_dense_one(operator):
    x, r, spread = normal(3, *operator.input_shape)
    if operator.is_complex and not operator.real_signals:
        x, r = x + 1j * r, r + 1j * spread
    message = uvamp.Message(r, operator.groups.mean(spread.exp()), operator.groups)
    y, noise = (
        operator.check_measurements(operator(x) + 0.3),
        torch.tensor([0.1], dtype=torch.float64),
    )
    step, divergence, complement = operator.solve(message, operator.prepare(y), noise)
    mean, slope = dense_solve(operator, message, y, noise)
    torch.testing.assert_close(r + step, mean)
    torch.testing.assert_close(divergence, operator.groups.mean(slope))
    torch.testing.assert_close(complement, 1 - divergence)


def test_each_block_shows_its_own_error():
    operator = uvamp.Blockwise(normal(400, 1024), 32, (32, 64))
    error = normal(32, 64) * torch.tensor([1.0, 10.0]).repeat_interleave(32)
    measurement = uvamp.VAMP(operator, uvamp.Gaussian(), 0.0).make_problem(operator(error))
    message = uvamp.Message(torch.zeros_like(error), measurement.power, operator.groups)
    shown = operator.error_variance(message, measurement)[0, [0, -1]]
    assert shown.tolist() == pytest.approx([1, 100], rel=0.25)


def test_what_lies_off_a_mask_is_ignored():
    net = uvamp.VAMP(uvamp.Mask(MASK), uvamp.Gaussian(), 0.1, depth=1)
    y = net.operator(normal(6, 7))
    assert torch.equal(net(torch.where(torch.from_numpy(MASK), y, torch.nan)), net(y))


def test_patterns_keep_their_share_and_kernels_their_brightness():
    mask = patterns.variable_density_mask((64, 64), 0.25)
    radius = patterns.frequency_radius((64, 64))
    assert mask.sum() == 1024
    assert mask[radius < 0.1].float().mean() > 3 * mask[radius > 0.3].float().mean()
    for kernel in (patterns.gaussian_kernel(1.6), patterns.motion_kernel(9.5, 30)):
        assert float(kernel.sum()) == pytest.approx(1)
        torch.testing.assert_close(kernel, kernel.flip(0, 1))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: uvamp.Mask(MASK)(torch.ones(7, 6)), r"must end in \(6, 7\)"),
        (lambda: uvamp.Mask(255 * MASK), "only 0 and 1"),
        (lambda: uvamp.MaskedFourier(np.zeros((4, 4))), "all zero"),
        (lambda: uvamp.MaskedFourier(MASK, real=True)(1j * normal(6, 7)), "real=True"),
        (lambda: uvamp.Convolution(np.ones((9, 9)), (6, 7)), "no larger"),
        (lambda: uvamp.Blockwise(np.ones((9, 4)), 3, (6, 7)), "one column for each"),
        (lambda: uvamp.ScrambledHadamard((6, 8), 0.5), "powers of two"),
        (lambda: uvamp.ScrambledDCT((8, 8), 25), "ratio must be at most 1"),
        (lambda: uvamp.ScrambledDCT((10**6, 10**6), 0.5), "limit"),
        (lambda: uvamp.WaveletBasis(8, "bior2.2"), "orthogonal"),
        (lambda: uvamp.InBasis(uvamp.Mask(MASK), uvamp.DCTBasis(42)), "signal shape"),
    ],
)
def test_bad_arguments_are_named(attempt, message):
    with pytest.raises(uvamp.InputError, match=message):
        attempt()
