"""LLRs say how often they are wrong."""

import pytest
import torch
from torch.nn.functional import softplus

from unrolled_vamp import QAM, Rayleigh, detect, transmit


@pytest.mark.parametrize(
    ("size", "order", "snr_db", "count"),
    [
        ((8, 4, 0.9), 16, 26, 8000),
        ((4, 4, 0.9), 64, 40, 5000),
        ((24, 16, 0.7), 16, 20, 1500),
        ((32, 32, 0.5), 4, 10, 500),
    ],
)
def test_bits_are_wrong_at_most_twice_as_often_as_claimed(size, order, snr_db, count):
    sent = transmit(Rayleigh(*size), QAM(order), snr_db, count, seed=5)
    for method in ("vamp", "auto"):
        llr = detect(sent.H, sent.y, QAM(order), sent.noise_variance, method=method).llr
        claimed, wrong = (-llr.abs()).sigmoid(), (llr < 0) != sent.bits
        for low in (0.1, 0.01, 0.001):
            band = (low <= claimed) & (claimed < 10 * low)
            assert claimed[band].sum() > 10 and wrong[band].sum() < 2 * claimed[band].sum()
        assert wrong.sum() > claimed.sum() / 2


@pytest.mark.parametrize("method", ["auto", "vamp"])
def test_orthogonal_senders_get_their_exact_llrs(method):
    H = torch.linalg.qr(Rayleigh(6, 3).batch(20, seed=0).cdouble()).Q * torch.tensor([0.5, 1, 3])
    y = transmit(Rayleigh(6, 3), QAM(16), 10, 20, seed=1).y.cdouble()
    found, exact = (detect(H, y, QAM(16), 0.1, method=each).llr for each in (method, "exact"))
    torch.testing.assert_close(found, exact)


@pytest.mark.parametrize(
    ("size", "snr_db", "count"), [((8, 8), 18, 2000), ((16, 16), 16, 800), ((32, 16, 0.9), 22, 500)]
)
def test_training_gains_information_beyond_the_standard_error(size, snr_db, count):
    sent = transmit(Rayleigh(*size), QAM(16), snr_db, count, seed=6)
    classical, trained = (
        softplus(
            (2 * sent.bits - 1)
            * detect(sent.H, sent.y, QAM(16), sent.noise_variance, method=each).llr
        ).mean((1, 2))
        for each in ("vamp", "auto")
    )
    gain = classical - trained
    assert gain.mean() > 2 * gain.std() / count**0.5
