"""Block error rates under a 5G LDPC code, beside Sionna's detectors. It needs the extra `sionna`.

python benchmarks/wireless_coded.py [PLOT.png]
"""

import itertools
import math
import sys
import time

import torch
from matplotlib.figure import Figure
from sionna.phy.fec.ldpc import LDPC5GDecoder, LDPC5GEncoder
from sionna.phy.mimo import EPDetector, KBestDetector, LinearDetector

from unrolled_vamp import QAM, GaussianNoise, Rayleigh, detect

QAM16, TARGET = QAM(16), 0.01
FEEDBACK = 0.7  # Belief propagation that has not converged is too sure.
BATCH, ENOUGH_ERRORS, MOST_BLOCKS = 50, 30, 2000
# Each system's size and correlation, and the SNR at which the sweeps start.
SYSTEMS = {"16×16": ((16, 16), 14.5), "64×32, correlation 0.7": ((64, 32, 0.7), 13.5)}

encoder = LDPC5GEncoder(768, 1024, num_bits_per_symbol=4, device="cpu")
options = {"llr_max": None, "device": "cpu"}
soft = LDPC5GDecoder(encoder, hard_out=False, return_infobits=False, return_state=True, **options)
hard = LDPC5GDecoder(encoder, num_iter=1, **options)  # goes on from there, for the message bits


def ours(H, y, noise, prior):
    return detect(H, y, QAM16, noise, prior_llr=prior).extrinsic


def theirs(detector):
    def run(H, y, noise, prior):
        covariance = noise * torch.eye(H.shape[1], dtype=H.dtype)
        # Its decoder clips so by default.
        return -detector(y, H, covariance.expand(len(H), -1, -1)).clamp(-20, 20)

    return run


def receivers(senders):
    """Each one's detector and its rounds with the decoder."""
    return {
        "Sionna LMMSE": (theirs(LinearDetector("lmmse", "bit", "app", "qam", 4, device="cpu")), 1),
        "Sionna EP": (theirs(EPDetector("bit", 4, device="cpu")), 1),
        "Sionna K-best, 64": (theirs(KBestDetector("bit", senders, 64, "qam", 4, device="cpu")), 1),
        "detect": (ours, 1),
        "detect, 3 rounds": (ours, 3),
    }


def wrong_blocks(channels, snr_db, detector, rounds, seed):
    """One batch's errors and its seconds in the detector. A decoded block stops, as by a CRC."""
    generator = torch.Generator().manual_seed(seed)
    message = torch.randint(2, (BATCH, encoder.k), generator=generator).float()
    x = QAM16.modulate(encoder(message).reshape(BATCH, -1, channels.columns, 4))
    H = channels.batch(x[..., 0].numel(), generator).unflatten(0, x.shape[:2])
    noise = channels.noise_variance(snr_db)
    y = GaussianNoise(noise).sample((H @ x[..., None])[..., 0], generator)
    prior, seconds = None, 0.0
    for _ in range(rounds):
        start = time.process_time()
        llr = detector(H.flatten(0, 1), y.flatten(0, 1), noise, prior).reshape(len(y), -1)
        seconds += time.process_time() - start
        logits, state = soft(-llr)
        wrong = (hard(-llr, msg_v2c=state) != message).any(1)
        if not wrong.any():
            break
        H, y, message = H[wrong], y[wrong], message[wrong]
        prior = FEEDBACK * (-logits - llr)[wrong].reshape(-1, channels.columns, 4)
    return int(wrong.sum()), seconds


def sweep(channels, snr_db, detector, rounds):
    """(SNR, errors, blocks, seconds) up to the first point below the target, on the same data."""
    while True:
        errors = seconds = blocks = 0
        while errors < ENOUGH_ERRORS and blocks < MOST_BLOCKS:
            wrong, spent = wrong_blocks(channels, snr_db, detector, rounds, seed=blocks)
            errors, seconds, blocks = errors + wrong, seconds + spent, blocks + BATCH
        yield snr_db, errors, blocks, seconds
        if errors < TARGET * blocks:
            return
        snr_db += 0.5


def crossing(curve):
    """The SNR at the target, between the last two points, on a logarithmic scale."""
    (low, above), (high, below) = ((p[0], math.log(max(p[1], 0.5) / p[2])) for p in curve[-2:])
    return low + (high - low) * (above - math.log(TARGET)) / (above - below)


def main(plot):
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    panels = figure.subplots(1, len(SYSTEMS), sharey=True)
    for axes, (title, (size, first)) in zip(panels, SYSTEMS.items(), strict=True):
        print(f"{title}: SNR at a block error rate of {TARGET}, detection time for each block")
        for (name, receiver), marker in zip(receivers(size[1]).items(), itertools.cycle("sv^oD")):
            wrong_blocks(Rayleigh(*size), 30, *receiver, seed=0)  # A first call loads or compiles.
            curve = list(sweep(Rayleigh(*size), first, *receiver))
            milliseconds = 1e3 * curve[-1][3] / curve[-1][2]
            counts = ", ".join(f"{snr} dB {wrong}/{blocks}" for snr, wrong, blocks, _ in curve)
            print(f"  {name:18} {crossing(curve):.2f} dB {milliseconds:5.1f} ms ({counts})")
            snrs, errors, blocks, _ = torch.tensor([point for point in curve if point[1]]).T
            spread = (errors * (1 - errors / blocks)).sqrt() / blocks
            label = f"{name}: {milliseconds:.1f} ms"
            axes.errorbar(snrs, errors / blocks, spread, marker=marker, markersize=4, label=label)
        axes.axhline(TARGET, color="grey", linestyle=":")
        axes.set(title=title, xlabel="SNR per receiver (dB)", yscale="log", ylim=(1e-3, 1.2))
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=2, frameon=False)
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("block error rate")
    figure.savefig(plot, dpi=100)


if __name__ == "__main__":
    with torch.no_grad():
        main(sys.argv[1] if sys.argv[1:] else "coded-link.png")
