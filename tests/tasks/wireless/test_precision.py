"""Single precision gives what double does, whatever torch's settings and the batch are."""

import pytest
import torch

import unrolled_vamp as uvamp
from unrolled_vamp import QAM, Rayleigh, detect, transmit
from unrolled_vamp.tasks.wireless.channel import Channel

QAM16 = QAM(16)
WAYS = [{"method": name} for name in ("auto", "vamp", "lmmse")]


def random(*shape, dtype=torch.complex128, seed=0):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def near_and_far(size, strong, count=100):
    """H, y and x with the first senders 70 dB above the rest, under noise of variance 1e-3."""
    H = Rayleigh(*size).batch(count, seed=0, dtype=torch.complex128)
    H[..., :strong] *= 10**3.5
    x = QAM16.sample((count, size[1]), 1)
    return H, (H @ x.cdouble()[..., None])[..., 0] + 1e-3**0.5 * random(count, size[0]), x


@pytest.mark.parametrize("shape", [(6, 10), (10, 6), (6, 6)])
def test_the_solve_has_a_variance_for_each_entry(shape):
    A, y = random(2, *shape), random(2, shape[0])
    r, t = random(2, shape[1], seed=2), random(2, shape[1], dtype=torch.float64, seed=3).exp()
    channel, noise = Channel(A), torch.full((2, 1), 0.3, dtype=torch.float64)
    step, alpha, complement = channel.solve(uvamp.Message(r, t), channel.prepare(y), noise)
    covariance = torch.linalg.inv(A.mH @ A / 0.3 + torch.diag_embed(1 / t))
    expected = covariance @ (A.mH @ y[..., None] / 0.3 + (r / t)[..., None])
    torch.testing.assert_close(r + step, expected[..., 0])
    torch.testing.assert_close(alpha, covariance.diagonal(0, 1, 2).real / t)
    torch.testing.assert_close(complement, 1 - alpha)


@pytest.mark.filterwarnings("ignore:Detector diverged")
@pytest.mark.parametrize(("size", "strong"), [((3, 3), 1), ((8, 8), 7), ((32, 16, 0.7), 8)])
def test_senders_70_db_apart(size, strong):
    H, y, x = near_and_far(size, strong)
    for way in WAYS + [{"method": "exact"}] * (size[1] == 3):
        double, single = (
            detect(H.to(kind), y.to(kind), QAM16, 1e-3, **way) for kind in (H.dtype, torch.cfloat)
        )
        assert single.llr.dtype == torch.float32
        assert (single.bits != double.bits).float().mean() < 1e-3
        assert (single.symbols != x).float().mean() < (0.1 if way["method"] == "lmmse" else 0.01)
    estimate = uvamp.Detector(QAM16)(y.cfloat(), H.cfloat(), 1e-3)
    assert ((estimate - x).abs() > QAM16.spacing / 2).float().mean() < 0.01


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_a_vector_does_not_depend_on_the_rest_of_the_batch(way):
    sent = transmit(Rayleigh(8, 8), QAM16, 20, 6, seed=0)
    H, y, _ = near_and_far((8, 8), 2, count=5)
    prior = random(11, 8, 4, dtype=torch.float32)
    prior[6:] *= torch.inf
    noise = torch.tensor([sent.noise_variance] * 6 + [0, 1e-3, 1e-3, 1, 1e9])
    H, y = torch.cat([sent.H, H.cfloat()]), torch.cat([sent.y, y.cfloat()])
    together = detect(H, y, QAM16, noise, prior_llr=prior, **way).extrinsic
    for i in range(11):
        alone = detect(H[i], y[i], QAM16, noise[i], prior_llr=prior[i], **way).extrinsic
        torch.testing.assert_close(alone, together[i], atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize("snr_db", [0, 40, 80])
def test_exact_llrs_in_single_precision_are_those_in_double(snr_db):
    sent = transmit(Rayleigh(3, 5), QAM(4), snr_db, 50, seed=0)
    single, double = (
        detect(sent.H, y, QAM(4), sent.noise_variance, method="exact").llr
        for y in (sent.y, sent.y.cdouble())
    )
    torch.testing.assert_close(single, double.float(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("method", ["auto", "vamp", "lmmse", "exact"])
def test_autocast_changes_nothing_on_a_real_channel(method):
    """Autocast leaves complex products alone, so only real ones show a missing guard."""
    H, y = random(5, 20, 16, dtype=torch.float32), random(5, 20, dtype=torch.float32, seed=1)
    expected = detect(H, y, uvamp.PSK(2), 1.0, method=method).llr
    with torch.autocast("cpu"):
        assert torch.equal(detect(H, y, uvamp.PSK(2), 1.0, method=method).llr, expected)


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_results_do_not_depend_on_how_torch_multiplies(way):
    sent = transmit(Rayleigh(32, 32), QAM16, 26, 20, seed=0)
    arguments = sent.H, sent.y, QAM16, sent.noise_variance
    expected, before = detect(*arguments, **way).llr, torch.backends.mkldnn.matmul.fp32_precision
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        with torch.autocast("cpu"):
            found = detect(*arguments, **way).llr
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = before
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0.01)
