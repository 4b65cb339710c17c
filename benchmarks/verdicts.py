"""Problems for ``robustness.py`` beyond ``hard_problems``: real signals, and networks.

Each is a function of (count, seed) that gives the true signals and their assessment. Real signals
need UNROLLED_VAMP_DATA: ``ecg/train.npz``, ``ecg/test-signals.npy`` and ``speech.npz``.
"""

import functools
import os
from pathlib import Path

import numpy as np
from hard_problems import PROBLEMS, Problem, gaussian, sparse
from skimage import data

import unrolled_vamp as uvamp

FOLDER = Path(os.environ.get("UNROLLED_VAMP_DATA", "none"))


def real(name, count):
    if name == "photograph":
        return data.camera()[:: -(-512 // count), 128:384] / 255
    if name == "ECG":
        return np.load(FOLDER / "ecg/test-signals.npy")[:count].astype(float)
    x = np.load(FOLDER / "speech.npz")["test"].astype(float)
    return x[:: -(-len(x) // count)]


def noisy(z, snr_db, rng):
    deviation = np.sqrt(np.mean(z**2) * 10 ** (-snr_db / 10))
    return (z + deviation * rng.standard_normal(z.shape)).astype(np.float32)


def in_a_basis(name, kind, rows, basis):
    def run(count, seed):
        rng, x = np.random.default_rng(seed), real(name, count)
        sampling = np.eye(256)[rng.choice(256, rows, replace=False)]
        A = gaussian(rng, rows, 256) if kind == "Gaussian" else sampling
        return x, uvamp.reconstruct(A, noisy(x @ A.T, 50, rng), basis=basis)

    return run


def shipped(name, signals, snr_db):
    def run(count, seed):
        rng, net = np.random.default_rng(seed), uvamp.load(name)
        x = real(signals, count) if isinstance(signals, str) else signals(rng, (count, 500))
        return x, uvamp.assess(net, noisy(net.operator(x).numpy(), snr_db, rng))

    return run


def classical(build, problem):
    def run(count, seed):
        A, x, y = problem.draw(count, seed)
        return x, uvamp.assess(build(A), y)

    return run


def converted(likelihood, density):
    def run(count, seed):
        A, x, z = Problem(signals=sparse(density), noise_variance=0).draw(count, seed)
        net = uvamp.GeneralizedVAMP(A, PRIOR, likelihood, damping=0.8)
        return x, uvamp.assess(net, likelihood.sample(z, seed))

    return run


def random_walks(snr_db):
    def run(count, seed):
        rng = np.random.default_rng(seed)
        x, A = rng.normal(size=(700 + count, 48)).cumsum(1), gaussian(rng, 32, 48)
        net = uvamp.train_automatically(A, x[:700], 0.01, steps=2, progress=False).network
        return x[700:], uvamp.assess(net, noisy(x[700:] @ A.T, snr_db, rng))

    return run


PRIOR = uvamp.BernoulliGaussian(0.1)
_NETWORKS = {
    "VAMP": functools.partial(uvamp.VAMP, denoiser=PRIOR, noise_variance=2e-5, depth=20),
    "tuned VAMP": functools.partial(uvamp.VAMP, denoiser=PRIOR, depth=40, self_tuning=True),
    "AMP": functools.partial(uvamp.AMP, denoiser=PRIOR),
}
_HARD = (
    "standard", "10 dB", "condition number 1e6", "0/1, half ones", "column norms span 10",
    "columns correlated 0.9", "N = 64", "random cosines", "lowest 200 cosines", "every other entry",
    "blur of width 2", "10 zero columns", "density 0.28", "power law, exponent 0.7",
)  # fmt: skip

NETWORKS = {
    f"{name}, {row}": classical(build, PROBLEMS[row])
    for name, build in _NETWORKS.items()
    for row in _HARD
}
for _name in ("lvamp", "lamp"):
    for _density, _snr in [(0.1, 40), (0.1, 20), (0.1, 5), (0.2, 40), (0.3, 40)]:
        NETWORKS[f"`{_name}`, density {_density}, {_snr} dB"] = shipped(
            _name, sparse(_density), _snr
        )
for _snr in (35, 15, 5):
    NETWORKS[f"trained on random walks, {_snr} dB"] = random_walks(_snr)
for _name, _likelihood in {
    "outliers": uvamp.Outliers(2e-5, 0.05, 2.0),
    "6 bits": uvamp.Quantizer.for_variance(6, 0.2),
    "2 bits": uvamp.Quantizer.for_variance(2, 0.2),
}.items():
    for _density in (0.1, 0.3):
        NETWORKS[f"{_name}, density {_density}"] = converted(_likelihood, _density)

REAL = {
    f"{name} in {basis}, {kind} {rows}": in_a_basis(name, kind, rows, basis)
    for name, basis in [("ECG", "dct"), ("ECG", "db4"), ("speech", "dct"), ("photograph", "haar")]
    for kind in ("Gaussian", "samples")
    for rows in (64, 128)
} | {
    f"`ecg` on {signals}, {snr} dB": shipped("ecg", signals, snr)
    for signals, snr in [("ECG", 45), ("ECG", 25), ("ECG", 10), ("speech", 45), ("photograph", 45)]
}
