"""The gradient in an operator's own entries either flows or is refused."""

import pytest
import torch

import unrolled_vamp as uvamp

FIXED = {
    "sparse": uvamp.Sparse,
    "torch sparse": lambda P: uvamp.Sparse(P.to_sparse()),
    "blur": lambda P: uvamp.Blur(P, (6, 6)),
    "coils": lambda P: uvamp.MultiCoil(P[None], torch.ones(3, 4)),
    "Radon": lambda P: uvamp.Radon((4, 4), 100 * P[0]),
    "real dense": uvamp.RealDense,
    "blockwise": lambda P: uvamp.Blockwise(P, 2, (4, 4)),
    "convolution": lambda P: uvamp.Convolution(P, (6, 6)),
    "mask": lambda P: uvamp.Mask(P.round()),
    "Fourier": lambda P: uvamp.MaskedFourier(P.round()),
    "lazy": lambda P: uvamp.LazyHaar(P[0], 8),
}


def entries():
    return 0.3 + torch.rand(3, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("make", FIXED.values(), ids=FIXED)
def test_an_operator_that_keeps_a_copy_refuses_to_cut_a_gradient(make):
    P = torch.nn.Parameter(entries())
    with pytest.raises(uvamp.InputError, match=r"requires a gradient.*detach"):
        make(P)
    with torch.no_grad():
        assert make(P).input_shape == make(P.detach()).input_shape


def test_a_derivative_in_forward_mode_is_not_cut_either():
    P, x = entries(), torch.ones(4, dtype=torch.float64)
    _, tangent = torch.func.jvp(lambda P: uvamp.Dense(P)(x), (P,), (P,))
    torch.testing.assert_close(tangent, P @ x)
    with pytest.raises(uvamp.InputError, match="requires a gradient"):
        torch.func.jvp(lambda P: uvamp.RealDense(P)(x), (P,), (P,))


@pytest.mark.parametrize(
    "make",
    [
        uvamp.Dense,
        lambda P: uvamp.InBasis(uvamp.Dense(P), uvamp.DCTBasis(4)),
        lambda P: uvamp.MultipleVectors(uvamp.Dense(P), 2),
    ],
)
def test_the_gradient_through_dense_matches_finite_differences(make):
    net = uvamp.VAMP(None, uvamp.BernoulliGaussian(0.5), 0.1, depth=2)
    y = entries()[:2, :3]
    assert torch.autograd.gradcheck(lambda P: net(y, make(P)), entries().requires_grad_())


def test_dense_follows_a_parameter_that_is_trained():
    P = torch.nn.Parameter(entries())
    operator = uvamp.Dense(P)
    with torch.no_grad():
        P *= 2
    torch.testing.assert_close(operator(torch.eye(4).double()).T, 2 * entries())


def test_a_wrapped_matrix_with_uneven_columns_follows_its_parameter():
    A = uvamp.IIDGaussian(20, 30).sample() * torch.logspace(0, 2, 30)
    P, y, prior = torch.nn.Parameter(A.clone()), A.T[:2], uvamp.JointlySparse(0.1)
    net = uvamp.VAMP(uvamp.MultipleVectors(P, 2), prior, 0.1, depth=2)
    with torch.no_grad():
        P *= 2
    expected = uvamp.VAMP(uvamp.MultipleVectors(2 * A, 2), prior, 0.1, depth=2)(y)
    torch.testing.assert_close(net(y), expected)
