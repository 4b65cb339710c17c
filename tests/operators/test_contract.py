"""What every operator promises, checked against its dense matrix."""

import pytest
import torch
from scipy.sparse.linalg import aslinearoperator

import unrolled_vamp as uvamp
from unrolled_vamp.core.registry import registered_types
from unrolled_vamp.operators.iterative import IterativeOperator
from unrolled_vamp.operators.matrices.matrix import Matrix
from unrolled_vamp.operators.product import IterativeProduct

GENERATOR = torch.Generator().manual_seed(5)


def normal(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=GENERATOR)


WIDE, COMPLEX, MASK = normal(5, 9), normal(5, 9, dtype=torch.complex128), normal(6, 7) > 0
MAPS = normal(3, 6, 7, dtype=torch.complex128) * (torch.arange(7) > 1)
EXACT = {"tolerance": 1e-12}
OPERATORS = {
    "dense": lambda: uvamp.Dense(WIDE),
    "dense, tall": lambda: uvamp.Dense(WIDE.T),
    "dense, complex": lambda: uvamp.Dense(COMPLEX),
    "dense, deficient": lambda: uvamp.Dense(WIDE.T @ WIDE),
    "matrix": lambda: Matrix(WIDE),
    "matrix, tall and complex": lambda: Matrix(COMPLEX.T),
    "multiple vectors": lambda: uvamp.MultipleVectors(uvamp.Dense(WIDE), 3),
    "multiple masked vectors": lambda: uvamp.MultipleVectors(uvamp.Mask(MASK[0]), 3),
    "scrambled DCT": lambda: uvamp.ScrambledDCT((6, 10), 0.4),
    "scrambled DCT, 1-D": lambda: uvamp.ScrambledDCT(25, 0.5),
    "scrambled Hadamard": lambda: uvamp.ScrambledHadamard((4, 8), 0.5),
    "blockwise": lambda: uvamp.Blockwise(WIDE, 3, (6, 9)),
    "Fourier": lambda: uvamp.MaskedFourier(MASK),
    "convolution": lambda: uvamp.Convolution(WIDE[:3, :3], (6, 7)),
    "mask": lambda: uvamp.Mask(MASK),
    "DCT basis": lambda: uvamp.DCTBasis((4, 5)),
    "wavelet basis": lambda: uvamp.WaveletBasis((8, 12), "db2", 2),
    "in a basis": lambda: uvamp.InBasis(uvamp.ScrambledDCT((4, 5), 0.5), uvamp.DCTBasis((4, 5))),
    "sparse": lambda: uvamp.Sparse((WIDE * (WIDE > 0)).to_sparse(), (3, 3), **EXACT),
    "sparse, complex": lambda: uvamp.Sparse((COMPLEX * (WIDE > 0)).to_sparse(), **EXACT),
    "coils": lambda: uvamp.MultiCoil(MAPS, MASK, **EXACT),
    "Radon": lambda: uvamp.Radon((6, 7), [0, 25, 90, 140], centre=3.4, **EXACT),
    "fan": lambda: uvamp.Radon((6, 7), [0, 70, 250], detectors=9, source_distance=15, **EXACT),
    "blur": lambda: uvamp.Blur(WIDE[:3, :4].exp(), (5, 6), **EXACT),
    "blur, with a step": lambda: uvamp.Blur(WIDE[:3, :4].exp(), (3, 4), step=2, **EXACT),
    "diagonal": lambda: uvamp.Diagonal(COMPLEX),
    "gains @ dense": lambda: uvamp.Diagonal(WIDE[:, 0]) @ WIDE,
    "gains @ matrix": lambda: uvamp.Diagonal(COMPLEX[:, 0]) @ Matrix(WIDE),
    "gains @ diagonal": lambda: uvamp.Diagonal(WIDE[0].relu()) @ uvamp.Diagonal(COMPLEX),
    "gains @ scrambled": lambda: uvamp.Diagonal(WIDE[0].relu()) @ uvamp.ScrambledDCT((3, 6), 0.5),
    "gains @ Fourier": lambda: uvamp.Diagonal(MAPS[0]) @ uvamp.MaskedFourier(MASK),
    "gains @ coils": lambda: uvamp.Diagonal(MAPS[0].real) @ uvamp.MultiCoil(MAPS, MASK, **EXACT),
    "dense @ scrambled": lambda: uvamp.Dense(WIDE) @ uvamp.ScrambledDCT(18, 0.5),
    "dense @ gains": lambda: uvamp.Dense(COMPLEX) @ uvamp.Diagonal(COMPLEX[0]),
    "scrambled @ dense": lambda: uvamp.ScrambledDCT(5, 0.6) @ COMPLEX,
    "mask @ blur": lambda: uvamp.Mask(MASK) @ uvamp.Blur(WIDE[:3, :4].exp(), (6, 7), **EXACT),
}
# These have no solve, or one for another model of x's error, and tests of their own.
TESTED_ELSEWHERE = {"PlainMatrix", "Channel", "Balanced", "RealDense"}


@pytest.fixture(params=OPERATORS)
def operator(request):
    return OPERATORS[request.param]()


def dtype_of(operator):
    return torch.complex128 if operator.is_complex else torch.float64


def dense(operator):
    units = torch.eye(operator.columns, dtype=dtype_of(operator))
    return operator(units.reshape(-1, *operator.input_shape)).flatten(1).T


def trace(operator, matrix):
    """The trace, or for an iterative operator what its own probes show of it."""
    if not isinstance(operator, IterativeOperator):
        return matrix.trace().real
    probes = operator.probes.flatten(1).to(matrix.dtype)
    shown = (probes @ matrix @ probes.T).diagonal().real.mean()
    torch.testing.assert_close(shown, matrix.trace().real, rtol=0.25, atol=0)
    return shown


def test_every_registered_operator_is_here():
    types = registered_types().items()
    built_in = {name for name, cls in types if cls.__module__.startswith("unrolled_vamp.")}
    names = {name for name in built_in if issubclass(registered_types()[name], uvamp.Operator)}
    assert not names - TESTED_ELSEWHERE - {type(make()).__name__ for make in OPERATORS.values()}


def test_adjoint_and_energy(operator):
    A, y = dense(operator), normal(2, *operator.output_shape, dtype=dtype_of(operator))
    torch.testing.assert_close(operator.adjoint(y).flatten(1), y.flatten(1) @ A.conj())
    energy = operator.energy(y.real).sum()
    if isinstance(operator, uvamp.Radon):
        torch.testing.assert_close(energy, trace(operator, A.mH @ A), rtol=1e-5, atol=0)
    elif isinstance(operator, IterativeProduct):  # Its probes estimate the energy.
        torch.testing.assert_close(energy, A.abs().square().sum(), rtol=0.15, atol=0)
    else:
        torch.testing.assert_close(energy, A.abs().square().sum())


def test_solve_and_divergence(operator):
    A, dtype = dense(operator), dtype_of(operator)
    r, y = (normal(2, *s, dtype=dtype) for s in (operator.input_shape, operator.output_shape))
    y = operator.check_measurements(y)
    t, noise = torch.tensor([[[0.3], [2.0]], [[0.1], [1e-3]]], dtype=torch.float64)
    message = uvamp.Message(r, operator.per_signal(t), operator.groups)
    step, divergence, complement = operator.solve(message, operator.prepare(y), noise)
    support = getattr(operator, "support", None)
    for i in range(2):
        precision = A.mH @ A / noise[i] + torch.eye(operator.columns) / t[i]
        covariance = torch.linalg.inv(precision)
        target = A.mH @ y[i].flatten() / noise[i] + r[i].flatten() / t[i]
        expected = torch.linalg.solve(precision, target)  # More accurate than the inverse.
        if support is not None:
            covariance, expected = covariance * support.flatten(), expected * support.flatten()
        torch.testing.assert_close((r + step)[i].flatten(), expected)
        torch.testing.assert_close(
            divergence[i].mean(), trace(operator, covariance / t[i]) / len(A.T)
        )
    torch.testing.assert_close(divergence + complement, torch.ones_like(divergence))


@pytest.mark.filterwarnings("ignore:.*diverged")  # Not all of these operators mix.
def test_precision_follows_the_input_and_survives_a_checkpoint(operator, tmp_path):
    net = uvamp.VAMP(operator, uvamp.SoftThreshold(), 0.1, depth=2)
    uvamp.save(net, tmp_path / "model.safetensors")
    for dtype in (torch.float32, torch.float64):
        y = operator(normal(2, *operator.input_shape, dtype=dtype))
        assert y.real.dtype == net(y).real.dtype == dtype
        torch.testing.assert_close(uvamp.load(tmp_path)(y), net(y))


UNREGISTERED = {
    "real dense": lambda: uvamp.RealDense(COMPLEX),
    "lazy": lambda: uvamp.LazyHaar(WIDE[0].abs(), 12),
    "functions": lambda: uvamp.MatrixFree(lambda x: x.view(len(x), -1) @ WIDE.T.to(x), shape=9),
    "SciPy": lambda: uvamp.MatrixFree.wrap(aslinearoperator(WIDE.numpy())),
    "complex functions": lambda: uvamp.MatrixFree(torch.fft.fft, shape=6, dtype=torch.float32),
}
EVERY = OPERATORS | UNREGISTERED


@pytest.mark.parametrize("make", EVERY.values(), ids=EVERY)
def test_an_empty_batch_gives_an_empty_estimate(make):
    operator = make()
    y = operator(torch.zeros(0, *operator.input_shape))
    assert y.shape == (0, *operator.output_shape)
    assert y.dtype == operator(torch.zeros(operator.input_shape)).dtype
    estimate = uvamp.VAMP(operator, uvamp.Gaussian(), 0.1, 2)(y)
    assert estimate.shape == operator.adjoint(y).shape == (0, *operator.input_shape)


@pytest.mark.parametrize("make", EVERY.values(), ids=EVERY)
def test_autocast_costs_no_precision(make):
    def results():
        operator = make()
        x = torch.randn(2, *operator.input_shape, generator=torch.Generator().manual_seed(0))
        y, ones = operator(x), torch.ones(2, 1)
        r = operator.adjoint(y)
        message = uvamp.Message(r, operator.per_signal(ones), operator.groups)
        return y, r, operator.energy(x), *operator.solve(message, operator.prepare(y), ones)

    with torch.autocast("cpu"):
        found = results()
    torch.testing.assert_close(found, results(), rtol=1e-4, atol=1e-4)
