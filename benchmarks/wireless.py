"""The figures of docs/wireless.md. Name the tables to print: rates, ml, calibration, speed."""

import functools
import math
import sys
import time

import numpy as np
import torch

from unrolled_vamp import QAM, Message, Rayleigh, detect, error_rate, load, transmit

QAM16 = QAM(16)


def detectors():
    return {
        "LMMSE": functools.partial(detect, method="lmmse"),
        "VAMP": functools.partial(detect, method="vamp"),
        "mimo": functools.partial(detect, model=load("mimo")),
    }


def rates():
    """Symbol error rates ± standard error, until each has 200 errors."""
    for size, snr_db in [
        ((64, 32), 16),
        ((64, 32, 0.5), 20),
        ((32, 32), 24),
        ((32, 32), 20),
        ((8, 8), 22),
    ]:
        runs = detectors()
        if size[0] >= 2 * size[1]:  # There mimo runs the classical layers.
            del runs["mimo"]
        generator, counts = torch.Generator().manual_seed(301), {name: [] for name in runs}
        while True:
            sent = transmit(Rayleigh(*size), QAM16, snr_db, 10_000, generator)
            for name, run in runs.items():
                found = run(sent.H, sent.y, QAM16, sent.noise_variance)
                counts[name].append((found.symbols != sent.x).sum(1).to(torch.uint8))
            runs.pop("LMMSE", None)  # One batch gives it thousands of errors.
            if all(torch.cat(counts[name]).sum() >= 200 for name in runs):
                break
        errors = {name: torch.cat(parts).double() for name, parts in counts.items()}
        if "mimo" in errors:
            errors["VAMP − mimo"] = errors["VAMP"] - errors["mimo"]
        print(f"{size}, {snr_db} dB, {len(errors['VAMP']):,} vectors")
        for name, count in errors.items():
            rate, error = count.mean() / size[1], count.std() / size[1] / math.sqrt(len(count))
            print(f"  {name:12} {rate:.2e} ± {error:.1e} ({count.sum():.0f} errors)", flush=True)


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


def calibration():
    """Bit errors over those that the LLRs imply: in all, then by the implied probability."""
    bins = [(0, 1), (0.1, 1), (0.01, 0.1), (0.001, 0.01), (0, 0.001)]
    print("system, SNR, detector, bit error rate;", *bins)
    for size, order, snr_db, count in [
        ((64, 32), 16, 12, 4000),
        ((64, 32), 16, 14, 10_000),
        ((64, 32, 0.5), 16, 15, 10_000),
        ((32, 16, 0.5), 16, 16, 10_000),
        ((64, 16, 0.8), 16, 18, 10_000),
        ((32, 32), 16, 19, 10_000),
        ((32, 32, 0.5), 16, 24, 10_000),
        ((8, 8), 16, 22, 40_000),
        ((4, 4), 16, 26, 50_000),
        ((4, 4), 4, 12, 50_000),
    ]:
        sent = transmit(Rayleigh(*size), QAM(order), snr_db, count, seed=302)
        for model in (None, "mimo"):
            found = detect(sent.H, sent.y, QAM(order), sent.noise_variance, model=model)
            implied, wrong = (-found.llr.abs()).sigmoid(), found.bits != sent.bits
            chosen = [(low <= implied) & (implied < high) for low, high in bins]
            cells = [f"{wrong[c].sum() / implied[c].sum():.2f} ({wrong[c].sum()})" for c in chosen]
            print(
                size,
                f"{order}-QAM",
                snr_db,
                model or "default",
                f"{wrong.float().mean():.1e};",
                *cells,
            )


def plain_lmmse(H, y, points, noise_variance):
    """Batched LMMSE in plain torch, with the same LLRs as output."""
    inverse = torch.linalg.inv(H.mH @ H + noise_variance * torch.eye(H.shape[-1]))
    error = noise_variance * inverse.diagonal(dim1=-2, dim2=-1).real
    estimate = (inverse @ (H.mH @ y[..., None]))[..., 0]
    return points.llr(Message(estimate / (1 - error), error / (1 - error)))


def speed():
    """10,000 channels of 64×32, 16-QAM, 10 layers: the best of five runs."""
    sent = transmit(Rayleigh(64, 32), QAM16, 16, 10_000, seed=3)
    runs = {"LMMSE in plain torch": plain_lmmse, **detectors()}
    best = dict.fromkeys(runs, math.inf)
    for _ in range(5):
        for name, run in runs.items():
            start = time.perf_counter()
            run(sent.H, sent.y, QAM16, sent.noise_variance)
            best[name] = min(best[name], time.perf_counter() - start)
    for name, seconds in best.items():
        print(f"{name:22} {seconds:.2f} s  {seconds / best['LMMSE in plain torch']:.2f}×")
    print(f"on {torch.get_num_threads()} threads")


if __name__ == "__main__":
    tables = {table.__name__: table for table in (rates, ml, calibration, speed)}
    for chosen in sys.argv[1:] or tables:
        print(f"\n{tables[chosen].__doc__}")
        tables[chosen]()
