"""What tuning to one matrix gains, on real signals under the measurements that their fields have.

python benchmarks/one_matrix.py [SIGNALS/MATRIX | SIGNALS ...] [--prior CHECKPOINT]

The signals come from the folder $UNROLLED_VAMP_DATA, which docs/benchmarks.md describes. Each row
is a whole run of `train_automatically`. With --prior, only the tuning is run, on the prior of a
checkpoint that was trained on the same signals.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np
import scipy.fft
import torch

import unrolled_vamp as uvamp
from unrolled_vamp.evaluation.measured import nmse_db
from unrolled_vamp.tasks.signals.training.examples import Examples
from unrolled_vamp.tasks.signals.training.gaussians import fit_gaussian
from unrolled_vamp.tasks.signals.training.tuning import tune
from unrolled_vamp.theory.baselines import best_linear

SNR_DB = {"ecg": 30, "spectra": 40, "wifi": 25}


def read(name: str) -> tuple[np.ndarray, np.ndarray]:
    """The examples and the test signals."""
    folder = Path(os.environ["UNROLLED_VAMP_DATA"])
    if name == "ecg":
        return np.load(folder / "ecg/train.npz")["x"], np.load(folder / "ecg/test-signals.npy")
    with np.load(folder / f"{name}.npz") as file:
        return file["train"], file["test"]


def filters(count: int, length: int, deviation: float) -> np.ndarray:
    """Evenly spaced Gaussian filters, each of which sums to 1."""
    distances = np.arange(length) - (np.arange(count) + 0.5)[:, None] * length / count
    shapes = np.exp(-((distances / deviation) ** 2) / 2)
    return shapes / shapes.sum(1, keepdims=True)


def matrices(name: str) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(1)
    if name == "spectra":
        return {"gaussian": rng.normal(size=(20, 200)) / 20**0.5, "filters": filters(10, 200, 7)}
    if name == "wifi":
        gaussian = rng.normal(size=(8, 30, 2)).view(complex)[..., 0] / 4
        return {"gaussian": gaussian, "pilots": np.eye(30, dtype=complex)[1::4]}
    gaussian, samples = rng.normal(size=(64, 256)) / 8, np.eye(256)
    half, frequencies = (rng.choice(256, count, replace=False) for count in (128, 96))
    return {
        "gaussian": gaussian,
        "half-lost": samples[np.sort(half)],
        "gap": samples[np.r_[:120, 136:256]],
        "every-fourth": samples[::4],
        "blur": filters(128, 256, 3),
        "cosines": scipy.fft.dct(samples, norm="ortho", axis=0)[frequencies],
        "zero-sums": gaussian - gaussian.mean(1, keepdims=True),
    }


def trained(A: np.ndarray, seen: np.ndarray, noise: float, checkpoint: str | None) -> uvamp.VAMP:
    if checkpoint is None:
        return uvamp.train_automatically(A, seen, noise, progress=False, verbose=True).network
    saved, examples = uvamp.load(checkpoint), Examples(A, seen, noise)
    net = uvamp.VAMP(A, getattr(saved, "denoiser", saved), noise)
    tune(net, examples, fit_gaussian(examples), None, None, print)
    return net


@torch.no_grad()
def judge(net: uvamp.VAMP, A: np.ndarray, seen: np.ndarray, unseen: np.ndarray) -> str:
    """The NMSE of Wiener and of the untuned and tuned networks, and the latter two's error bars."""
    noise, z = net.noise_variance or 0.0, unseen @ A.T
    pairs = np.random.default_rng(3).normal(size=(*z.shape, 2))
    unit = pairs.view(complex)[..., 0] / 2**0.5 if np.iscomplexobj(z) else pairs[..., 0]
    y, x, matrix, examples = map(torch.tensor, (z + noise**0.5 * unit, unseen, A, seen))
    linear = best_linear(matrix, y, noise, examples.to(y.dtype))
    cells = [f"{nmse_db(linear, x):.2f}"]
    for result in uvamp.assess(net.untuned(), y), uvamp.assess(net, y):
        squares = (result.estimate - x).abs().square()
        inside = squares < (2.996 if x.is_complex() else 3.841) * result.variance
        # Where the matrix leaves entries unmeasured, only those count.
        covered = inside[:, ~matrix.any(0) | matrix.any(0).all()].double().mean()
        gap = (10 * (result.variance.sum(1) / squares.sum(1)).log10()).abs().median()
        cells.append(f"{nmse_db(result.estimate, x):.2f}, {covered:.0%}, {gap:.1f}")
    reliable = squares.sum(1)[result.reliable] / x.abs().square().sum(1)[result.reliable]
    verdicts = f"{len(reliable)} of {len(x)}, {int((reliable > 0.1).sum())}"
    return " | ".join([*cells, verdicts])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("rows", nargs="*", default=[*SNR_DB])
    parser.add_argument("--prior")
    arguments = parser.parse_args()
    print(
        "| problem | Wiener | untuned: NMSE, in the 95% band, median gap of the predicted error"
        " | tuned | reliable, and of those above -10 dB | CPU seconds |"
    )
    for name, snr_db in SNR_DB.items():
        for label, A in matrices(name).items():
            if {name, f"{name}/{label}"} & set(arguments.rows):
                seen, unseen = read(name)
                noise = float(np.mean(abs(seen @ A.T) ** 2)) * 10 ** (-snr_db / 10)
                started = time.process_time()
                net = trained(A, seen, noise, arguments.prior)
                seconds = time.process_time() - started
                print(
                    f"| {name}/{label} | {judge(net, A, seen, unseen)} | {seconds:.0f} |",
                    flush=True,
                )
