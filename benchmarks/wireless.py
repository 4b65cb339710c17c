"""The figures of docs/detection.md. Name the tables to print: rates, ml, calibration, speed."""

import functools
import itertools
import math
import sys
import time

import numpy as np
import torch
from torch.nn.functional import softplus

from unrolled_vamp import QAM, Message, Rayleigh, detect, error_rate, load, transmit

QAM16 = QAM(16)
BANDS = [(0.1, 1), (0.01, 0.1), (0.001, 0.01), (0, 0.001)]


def detectors():
    return {
        "LMMSE": functools.partial(detect, method="lmmse"),
        "VAMP": functools.partial(detect, method="vamp"),
        "mimo": functools.partial(detect, model=load("mimo")),
    }


def mean(samples):
    """The mean over vectors and its standard error. Errors come in bursts within a vector."""
    return float(samples.double().mean()), float(samples.double().std()) / math.sqrt(len(samples))


def lost_bits(llr, bits):
    """Each vector's cross-entropy for each bit: 1 less the information that its LLRs carry."""
    return softplus((2 * bits - 1) * llr).mean((1, 2)) / math.log(2)


def rates():
    """Symbol error rates and the information for each bit, ± standard error, on the same data."""
    for size, snr_db, count in [
        ((8, 8), 22, 30_000),
        ((16, 16), 17, 10_000),
        ((32, 32), 20, 10_000),
        ((32, 32, 0.5), 22, 10_000),
        ((8, 4, 0.9), 26, 30_000),
        ((24, 16, 0.7), 20, 10_000),
        ((64, 32), 16, 20_000),
        ((64, 32, 0.7), 17, 10_000),
    ]:
        sent, lost = transmit(Rayleigh(*size), QAM16, snr_db, count, seed=301), {}
        print(f"{size}, {snr_db} dB, {count:,} vectors")
        for name, run in detectors().items():
            found = run(sent.H, sent.y, QAM16, sent.noise_variance)
            lost[name] = lost_bits(found.llr, sent.bits)
            rate, error = mean((found.symbols != sent.x).float().mean(1))
            print(f"  {name:6} {rate:.2e} ± {error:.1e}, {1 - lost[name].mean():.5f} bits")
        print("  mimo gains {:.5f} ± {:.5f} bits".format(*mean(lost["VAMP"] - lost["mimo"])))


def maximum_likelihood(H, y, points, noise_variance):
    """The nearest of all 4⁴ received vectors."""
    indices = torch.cartesian_prod(*[torch.arange(4)] * 4)
    distances = (y[..., None] - H @ points.points[indices].T).abs().square().sum(1)
    bits = points.labels[indices[distances.argmin(1)]]
    return detect(H, y, points, noise_variance, method="lmmse")._replace(bits=bits)


def ml():
    """The SNR at which 4×4 QPSK reaches a symbol error rate of 1e-2."""
    for name, run in {"ML": maximum_likelihood, "default": detect, **detectors()}.items():
        snrs = [20, 22, 24] if name == "LMMSE" else [11, 12, 13, 14]
        curve = [
            error_rate(Rayleigh(4, 4), QAM(4), snr, run, errors=10**9, max_vectors=50_000).symbol
            for snr in snrs
        ]
        print(f"{name:8} {np.interp(2, -np.log10(curve), snrs, math.nan, math.nan):.2f} dB")


def snr_for(channels, points, bit_error_rate):
    """The SNR at which the classical detector claims about this rate, by bisection."""
    low, high = -5, 59
    while high - low > 0.5:
        middle = (low + high) / 2
        sent = transmit(channels, points, middle, 3000 // channels.columns, seed=0)
        llr = detect(sent.H, sent.y, points, sent.noise_variance, method="vamp").llr
        is_low = (-llr.abs()).sigmoid().mean() > bit_error_rate
        low, high = (middle, high) if is_low else (low, middle)
    return high


def overconfidence(llr, bits):
    """For each band of claimed probability: errors made over claimed, and the standard error."""
    claimed, wrong = (-llr.abs()).sigmoid(), (llr < 0) != bits
    for low, high in BANDS:
        band = (low <= claimed) & (claimed < high)
        errors, error = mean((wrong & band).sum((1, 2)))
        expected = float(claimed[band].sum()) / len(llr)
        yield errors / expected, error / expected


def calibration():
    """Bit errors over those that the LLRs claim, by band, and the cross-entropy that mimo saves."""
    sizes = [(4, 4), (8, 4), (8, 8), (16, 16), (24, 16), (32, 32), (64, 32)]
    runs, ratios, savings = detectors(), {"VAMP": [], "mimo": []}, []
    print("system, QAM, SNR; for VAMP and for mimo, the bands", *BANDS)
    grid = itertools.product(sizes, (0, 0.6, 0.9), (4, 16, 64), (3e-2, 3e-3))
    for seed, (size, correlation, order, rate) in enumerate(grid):
        channels, points, lost = Rayleigh(*size, correlation), QAM(order), {}
        snr_db = snr_for(channels, points, rate)
        sent = transmit(channels, points, snr_db, int(700 / rate / order**0.5) // size[1], seed)
        line = f"{size} {correlation}, {order}, {snr_db} dB;"
        for name, rows in ratios.items():
            llr = runs[name](sent.H, sent.y, points, sent.noise_variance).llr
            lost[name] = lost_bits(llr, sent.bits)
            rows.append(list(overconfidence(llr, sent.bits)))
            line += "".join(f" {ratio:.1f}±{error:.1f}" for ratio, error in rows[-1]) + ";"
        savings.append(mean((lost["VAMP"] - lost["mimo"]) / lost["VAMP"].mean()))
        print(line, "saves {:.1%} ± {:.1%}".format(*savings[-1]), flush=True)
    for name, rows in ratios.items():
        for band, (ratio, error) in zip(BANDS, np.transpose(rows, (1, 2, 0)), strict=True):
            print(
                f"{name} {band}: median {np.median(ratio):.2f}, 95th percentile "
                f"{np.quantile(ratio, 0.95):.2f}, most {ratio.max():.2f}; above 2: "
                f"{(ratio > 2).sum()}, by a standard error: {(ratio - error > 2).sum()}"
            )
    saving, error = np.transpose(savings)
    print(
        f"mimo saves {np.median(saving):.1%} at the median. Of {len(saving)}, by a standard error, "
        f"it is better at {(saving > error).sum()} and worse at {(saving < -error).sum()}."
    )


def plain_lmmse(H, y, points, noise_variance):
    """Batched LMMSE in plain torch, with the same LLRs as output."""
    inverse = torch.linalg.inv(H.mH @ H + noise_variance * torch.eye(H.shape[-1]))
    error = noise_variance * inverse.diagonal(dim1=-2, dim2=-1).real
    estimate = (inverse @ (H.mH @ y[..., None]))[..., 0]
    return points.llr(Message(estimate / (1 - error), error / (1 - error)))


def speed():
    """10,000 channels of 64×32, 16-QAM, 10 layers: the least CPU time of three runs."""
    sent = transmit(Rayleigh(64, 32), QAM16, 16, 10_000, seed=3)
    runs = {"LMMSE in plain torch": plain_lmmse, **detectors()}
    best = dict.fromkeys(runs, math.inf)
    for _ in range(3):
        for name, run in runs.items():
            start = time.process_time()
            run(sent.H, sent.y, QAM16, sent.noise_variance)
            best[name] = min(best[name], time.process_time() - start)
    for name, seconds in best.items():
        print(f"{name:22} {seconds:.2f} s  {seconds / best['LMMSE in plain torch']:.2f}×")
    print(f"on {torch.get_num_threads()} threads")


if __name__ == "__main__":
    tables = {table.__name__: table for table in (rates, ml, calibration, speed)}
    for chosen in sys.argv[1:] or tables:
        print(f"\n{tables[chosen].__doc__}")
        tables[chosen]()
