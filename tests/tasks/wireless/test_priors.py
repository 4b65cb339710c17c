"""A decoder's LLRs go in, and extrinsic ones come out."""

import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp
from tests.reference import wireless as reference
from unrolled_vamp import PSK, QAM, Rayleigh, detect, transmit

WAYS = [{"method": name} for name in ("auto", "vamp", "lmmse", "exact")] + [{"model": "mimo"}]


def send(size, points, snr_db=12, count=3):
    """A transmission, with LLRs about it as a decoder's are: N(±2, 4)."""
    sent = transmit(Rayleigh(*size), points, snr_db, count, seed=0)
    noise = torch.randn(sent.bits.shape, generator=torch.Generator().manual_seed(1))
    return sent, 2 * (1 - 2 * sent.bits) + 2 * noise


def known(sent):
    return torch.inf * (1 - 2 * sent.bits)


def alphabet(points):
    return points.components().means.numpy(), points.labels.numpy()


@pytest.mark.parametrize("has_prior", [False, True])
@pytest.mark.parametrize(
    ("method", "size", "points"),
    [
        ("exact", (3, 2), QAM(16)),
        ("exact", (2, 3), PSK(2)),
        ("exact", (2, 3), PSK(8)),
        ("exact", (2, 1), QAM(16)),
        ("auto", (4, 4), QAM(4)),
        ("auto", (3, 5), QAM(4)),
        ("lmmse", (6, 4), QAM(64)),
        ("lmmse", (3, 5), PSK(8)),
    ],
)
def test_llrs_equal_numpy(method, size, points, has_prior):
    sent, prior = send(size, points)
    prior[:, 0], prior[:, -1, 0] = known(sent)[:, 0], -known(sent)[:, -1, 0]
    prior = prior.double().numpy() if has_prior else np.zeros(prior.shape)
    H, y, noise = sent.H.cdouble().numpy(), sent.y.cdouble().numpy(), sent.noise_variance
    plain = reference.lmmse if method == "lmmse" else reference.exhaustive
    expected = [plain(*each, *alphabet(points), noise) for each in zip(H, y, prior, strict=True)]
    found = detect(H, y, points, noise, method=method, prior_llr=prior if has_prior else None)
    np.testing.assert_allclose(found.extrinsic, expected, atol=1e-8)
    np.testing.assert_allclose(found.llr, expected + prior, atol=1e-8)


@pytest.mark.parametrize("strength", [0, 0.5])
@pytest.mark.parametrize("points", [QAM(16), PSK(8)])
def test_layers_equal_expectation_propagation_in_numpy(points, strength):
    sent, prior = send((10, 8), points, snr_db=15)
    H, y, prior = sent.H.cdouble(), sent.y.cdouble(), strength * prior.double()
    net = uvamp.Detector(points)
    states = net.states(net.make_problem(y, H, sent.noise_variance, prior if strength else None))
    estimates = torch.stack([state.estimate for state in states], 1)
    for found, *arrays in zip(estimates, H.numpy(), y.numpy(), prior.numpy(), strict=True):
        layers = reference.expectation_propagation(
            *arrays, *alphabet(points), sent.noise_variance, 10
        )
        np.testing.assert_allclose(found, list(layers), atol=1e-6)


@pytest.mark.parametrize("way", WAYS, ids=str)
@pytest.mark.parametrize("points", [QAM(16), PSK(8), PSK(2)])
def test_zeros_change_nothing_and_infinities_are_known_bits(points, way):
    sent, prior = send((4, 3), points, count=20)

    def run(prior):
        return detect(sent.H, sent.y, points, sent.noise_variance, prior_llr=prior, **way)

    plain = run(None)
    assert torch.equal(run(0 * prior).llr, plain.llr) and torch.equal(plain.extrinsic, plain.llr)
    for claims in (known(sent), -known(sent)):
        is_known = prior.abs() > 2
        found = run(claims.where(is_known, 0))
        assert found.extrinsic.isfinite().all()
        assert torch.equal(found.llr[is_known], claims[is_known])


@pytest.mark.parametrize("way", WAYS[:3], ids=str)
@pytest.mark.parametrize("size", [(6, 6, 0.9), (16, 8), (2, 5)])
def test_with_all_other_bits_known_a_bit_is_a_choice_of_two_vectors(size, way):
    sent, _ = send(size, points := QAM(16))
    H, y, noise = sent.H, sent.y, sent.noise_variance
    found = detect(H, y, points, noise, prior_llr=known(sent), **way).extrinsic
    for sender, place in np.ndindex(size[1], 4):
        scores = []
        for value in (0, 1):
            bits = sent.bits.clone()
            bits[:, sender, place] = value
            scores.append((y - (H @ points.modulate(bits)[..., None])[..., 0]).norm(dim=1) ** 2)
        expected = (scores[1] - scores[0]) / noise
        # Layers after the first leave each symbol a thousandth of its variance.
        slack = 1e-4 if way["method"] == "lmmse" else 1e-2
        torch.testing.assert_close(found[:, sender, place], expected, atol=10 * slack, rtol=slack)


@pytest.mark.parametrize("size", [(8, 8), (16, 8, 0.7)])
def test_priors_help_and_leave_the_extrinsic_llrs_true(size):
    sent, prior = send(size, QAM(16), count=1000)
    alone, helped = (
        detect(sent.H, sent.y, QAM(16), sent.noise_variance, prior_llr=each)
        for each in (None, prior)
    )
    errors = [((each.extrinsic < 0) != sent.bits).sum() for each in (alone, helped)]
    assert errors[1] < 0.7 * errors[0]
    assert 0.8 < errors[1] / (-helped.extrinsic.abs()).sigmoid().sum() < 1.2
    # Had a bit's own prior leaked into its extrinsic LLR, their sum would count it twice.
    claimed = (-helped.llr.abs()).sigmoid().sum()
    assert 0.75 < (helped.bits != sent.bits).sum() / claimed < 1.25


def test_gradients_reach_the_priors():
    sent, prior = send((4, 3), QAM(4), snr_db=3, count=2)
    net, y = uvamp.load("mimo").with_constellation(QAM(4)), sent.y.cdouble()
    assert torch.autograd.gradcheck(
        lambda prior: net.llr(y, sent.H, sent.noise_variance, prior),
        prior.double().requires_grad_(),
        fast_mode=True,
    )
