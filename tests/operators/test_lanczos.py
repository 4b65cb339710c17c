"""Spectra from Lanczos quadrature against singular value decompositions."""

import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp

GENERATOR = torch.Generator().manual_seed(0)
WIDE = uvamp.Haar(150, 400, 30).sample().float()
COMPLEX = uvamp.IIDGaussian(100, 400, is_complex=True).sample().to(torch.complex64)
MATRICES = {
    "wide": WIDE,
    "tall": uvamp.IIDGaussian(600, 300).sample().float(),
    "complex": COMPLEX,
    "rank-deficient": WIDE[:100].repeat(2, 1),
    "zeros and ones": torch.randint(2, (150, 400), generator=GENERATOR).float(),
    "orthonormal rows": uvamp.RowOrthogonal(150, 400).sample().float(),
    "a mask": torch.eye(400)[:150],
}


def functions(matrix, calls=None, **options):
    def counted(function):
        return lambda v: (calls is not None and calls.append(1)) or function(v.to(matrix.dtype))

    forward, adjoint = counted(lambda x: x @ matrix.T), counted(lambda y: y @ matrix.conj())
    return uvamp.MatrixFree(forward, adjoint, matrix.shape[1], **options)


def shares(spectrum):
    """α and 1 − α at ridges from 1e-6 to 100."""
    squares, weights = spectrum.singular_values.numpy() ** 2, spectrum.weights.numpy()
    ridges = np.logspace(-6, 2, 9)[:, None]
    return np.stack([(part / (squares + ridges)) @ weights for part in (ridges, squares)])


@pytest.mark.parametrize("matrix", MATRICES.values(), ids=MATRICES)
def test_the_spectrum_gives_the_divergence_at_any_noise(matrix):
    found, exact = (each(matrix).singular_spectrum() for each in (functions, uvamp.Dense))
    np.testing.assert_allclose(shares(found)[0], shares(exact)[0], rtol=0.05)
    # At the largest ridges 1 − α is the mean of s², of which one huge value is a noisy sample.
    np.testing.assert_allclose(shares(found)[1], shares(exact)[1], rtol=0.05, atol=1e-3)
    assert found.ratio == pytest.approx(exact.ratio)
    np.testing.assert_allclose(found.singular_values.max(), exact.singular_values.max(), rtol=0.01)


def test_a_real_signal_has_two_equations_in_each_complex_measurement():
    operator = uvamp.MatrixFree(
        lambda x: (x + 0j) @ COMPLEX.T, lambda y: (y @ COMPLEX.conj()).real, 400
    )
    found, exact = operator.singular_spectrum(), uvamp.RealDense(COMPLEX).singular_spectrum()
    np.testing.assert_allclose(shares(found), shares(exact), rtol=0.05)
    assert found.ratio == pytest.approx(0.5)


def test_each_operator_of_a_batch_has_its_own_divergence():
    gains = torch.rand(3, 150, generator=GENERATOR) * torch.tensor([[0.01], [1.0], [100.0]])
    gains[1, :100] = 0
    _, found = (uvamp.Diagonal(gains) @ functions(WIDE)).quadrature().shares(torch.ones(3, 1) / 100)
    squares = torch.linalg.svdvals(gains[..., None] * WIDE).square()
    torch.testing.assert_close(
        found[:, 0], (squares / (squares + 0.01)).sum(1) / 400, rtol=0.06, atol=0
    )


def test_the_spectrum_is_found_once_and_before_the_first_call():
    calls = []
    net = uvamp.VAMP(functions(MATRICES["tall"], calls), uvamp.Gaussian(), 0.1, depth=1)
    counts = []
    for _ in range(2):
        calls.clear()
        net(torch.ones(600))
        counts.append(len(calls))
    net.operator.singular_spectrum()
    assert counts[0] == counts[1] == len(calls)


def test_an_operator_that_is_trained_keeps_no_spectrum():
    def loss(scale):
        matrix = WIDE[:10, :16].double() * (1 + scale * torch.arange(16))
        operator = functions(matrix, dtype=torch.float64, tolerance=1e-12)
        return uvamp.VAMP(operator, uvamp.BernoulliGaussian(0.3), 0.01, 2)(matrix[:, 0]).norm()

    assert torch.autograd.gradcheck(loss, torch.tensor(0.1, dtype=torch.float64).requires_grad_())
    layer = torch.nn.Linear(400, 150, bias=False)
    operator = uvamp.MatrixFree(layer, shape=400)
    before = operator.singular_spectrum().singular_values.max()
    layer.weight.data *= 2
    np.testing.assert_allclose(operator.singular_spectrum().singular_values.max(), 2 * before)
