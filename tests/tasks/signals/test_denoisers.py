import numpy as np
import pytest
import torch

from tests.problems import SPARSE
from tests.reference.mixtures import posterior_mean, random_mixture
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Message
from unrolled_vamp.denoisers.transformed import TransformedPrior
from unrolled_vamp.denoisers.vector_mixture import VectorMixture


def noisy(*shape, is_complex=False):
    generator = torch.Generator().manual_seed(0)
    dtype = torch.complex128 if is_complex else torch.float64
    variance = 0.5 + torch.rand(*shape[:-1], 1, generator=generator, dtype=torch.float64)
    return Message(torch.randn(shape, generator=generator, dtype=dtype), variance)


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize(("count", "rank"), [(1, None), (3, None), (1, 2), (3, 2)])
def test_mixture_is_the_posterior_mean_and_knows_its_divergence(is_complex, count, rank):
    fields = random_mixture(6, count, is_complex, rank)
    message = noisy(4, 6, is_complex=is_complex)
    value, divergence = VectorMixture.from_covariances(*fields, rank=rank)(message)
    for index, (r, t) in enumerate(zip(message.value.numpy(), message.variance, strict=True)):

        def g(r, t=t):
            return posterior_mean(np.eye(6), r, float(t), *fields)

        np.testing.assert_allclose(value[index], g(r), atol=1e-12)
        steps = [*np.eye(6), *(1j * np.eye(6) if is_complex else [])]
        slopes = [np.vdot(e, g(r + 1e-5 * e) - g(r - 1e-5 * e)).real / 2e-5 for e in steps]
        assert float(divergence[index]) == pytest.approx(np.mean(slopes), abs=1e-8)


def test_mixture_moments():
    mixture = VectorMixture.from_covariances([1, 3], [[4.0, 0], [0, 0]], [np.eye(2)] * 2, rank=1)
    mean, variance = mixture.moments()
    assert mean.tolist() == [1, 0]
    assert float(variance) == pytest.approx(1 + 3 / 2)


def test_transformed_prior_shrinks_in_its_basis():
    basis = torch.linalg.qr(noisy(5, 5, is_complex=True).value)[0]
    offset, message = torch.arange(5.0), noisy(2, 5, is_complex=True)
    signal = message._replace(value=(message.value + offset) @ basis)
    value, divergence = TransformedPrior(SPARSE, offset, basis)(signal)
    torch.testing.assert_close(value, (SPARSE(message).value + offset) @ basis)
    torch.testing.assert_close(divergence, SPARSE(message).divergence)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: VectorMixture.from_covariances([1], [[0, 0]], [[[1, 2], [2, 1]]]), "semidefinite"),
        (lambda: VectorMixture.from_covariances([1], [[0, 0, 0]], [np.eye(2)]), r"\(K, N\)"),
        (lambda: VectorMixture.from_covariances(*random_mixture(3, 1))(noisy(2, 4)), "3 entries"),
        (lambda: TransformedPrior(SPARSE, [0, 0], [[1, 1], [0, 1]]), "orthonormal"),
    ],
)
def test_mistakes_are_named(make, words):
    with pytest.raises(InputError, match=words):
        make()


def test_a_transformed_priors_variances_are_tweedies():
    generator = torch.Generator().manual_seed(0)
    basis = torch.linalg.qr(torch.randn(12, 12, generator=generator).double()).Q
    prior = TransformedPrior(SPARSE, torch.ones(12), basis)
    r, t = torch.randn(12, generator=generator).double(), torch.full((1,), 0.2).double()
    jacobian = torch.func.jacrev(lambda r: prior(Message(r, t)).value)(r)
    torch.testing.assert_close(prior.posterior(Message(r, t)).variance, t * jacobian.diag())
