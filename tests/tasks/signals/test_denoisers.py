import numpy as np
import pytest
import torch

from tests.problems import SPARSE, perturb
from tests.reference.mixtures import posterior_mean, random_mixture
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Message
from unrolled_vamp.denoisers.transformed import TransformedPrior
from unrolled_vamp.denoisers.vector_mixture import VectorMixture
from unrolled_vamp.tasks.signals.convolutional import ConvDenoiser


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


@pytest.mark.parametrize("length", [1, 7, 32])
@pytest.mark.parametrize("is_complex", [False, True])
def test_cnn_takes_any_length_and_treats_signals_apart(length, is_complex):
    denoiser = perturb(ConvDenoiser(channels=4, is_complex=is_complex))
    message = noisy(2, 3, length, is_complex=is_complex)
    value = denoiser(message).value
    alone = denoiser(Message(message.value[1, 2], message.variance[1, 2])).value
    torch.testing.assert_close(value[1, 2], alone)
    assert not torch.allclose(value, message.value / (1 + message.variance))
    assert denoiser(Message(message.value[:0], message.variance[:0])).value.shape == (0, 3, length)


def test_cnn_does_not_depend_on_units_or_mean():
    weights, means, covariances = random_mixture(8, 1)
    r, t, _ = noisy(3, 8)
    values = []
    for unit, shift in [(1.0, 0.0), (1e-5, 0.3)]:
        torch.manual_seed(0)
        prior = VectorMixture.from_covariances(weights, unit * means + shift, unit**2 * covariances)
        denoiser = perturb(ConvDenoiser(prior, channels=4))
        values.append((denoiser.denoise(Message(unit * r + shift, unit**2 * t)) - shift) / unit)
    torch.testing.assert_close(*values)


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
        (lambda: ConvDenoiser()(noisy(4, is_complex=True)), "is_complex=True"),
        (lambda: ConvDenoiser(dilations=[]), "dilations"),
        (lambda: TransformedPrior(SPARSE, [0, 0], [[1, 1], [0, 1]]), "orthonormal"),
    ],
)
def test_mistakes_are_named(make, words):
    with pytest.raises(InputError, match=words):
        make()
