"""What `train --matrix --signals` picks for many kinds of signal, and how it does on unseen ones.

python benchmarks/own_data.py [NAME ...]
"""

import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.fft
import torch
from sklearn.datasets import load_digits

from unrolled_vamp.evaluation.measured import nmse_db
from unrolled_vamp.tasks.signals.training.automatic import train_automatically
from unrolled_vamp.theory.baselines import best_linear

Random = np.random.Generator
UNSEEN = 300


class Case(NamedTuple):
    draw: Callable[[Random, int], np.ndarray]
    examples: int
    rows: int
    snr_db: float = 40.0


def sparse(rng: Random, count: int, length: int, density: float) -> np.ndarray:
    return rng.normal(size=(count, length)) * (rng.random((count, length)) < density)


def cosines(coefficients: np.ndarray) -> np.ndarray:
    return scipy.fft.idct(coefficients, norm="ortho")


def smooth(rng: Random, count: int, length: int) -> np.ndarray:
    return cosines(rng.normal(size=(count, length)) / (1 + (np.arange(length) / 8) ** 3))


def steps(rng: Random, count: int) -> np.ndarray:
    return sparse(rng, count, 128, 0.04).cumsum(1) + rng.normal(size=(count, 1))


def subspaces(rng: Random, count: int) -> np.ndarray:
    bases = rng.normal(size=(6, 4, 48))[rng.integers(6, size=count)]
    return np.einsum("nd,ndm->nm", rng.normal(size=(count, 4)), bases)


CASES = {
    "sparse": Case(lambda rng, count: sparse(rng, count, 200, 0.1), 1000, 100),
    "sparse-no-noise": Case(lambda rng, count: sparse(rng, count, 200, 0.1), 200, 100, np.inf),
    "binary": Case(lambda rng, count: rng.choice([0.0, 1.0], (count, 128)), 200, 80, 15),
    "few-cosines": Case(lambda rng, count: cosines(sparse(rng, count, 128, 0.05)), 300, 48),
    "subspaces": Case(subspaces, 2000, 10),
    "digits": Case(lambda rng, count: load_digits().data[:count], 1497, 24, 30),
    "steps": Case(steps, 1000, 40),
    "steps-few": Case(steps, 60, 40),
    "smooth-long": Case(lambda rng, count: smooth(rng, count, 1024), 200, 64),
    "smooth-few": Case(lambda rng, count: smooth(rng, count, 128), 12, 24, np.inf),
}


def measure(case: Case) -> str:
    rng = np.random.default_rng(0)
    x = torch.tensor(case.draw(rng, case.examples + UNSEEN))
    seen, unseen = x[: case.examples], x[case.examples :]
    A = torch.tensor(rng.normal(size=(case.rows, x.shape[1]))) / case.rows**0.5
    noise = float((x @ A.T).var(0).mean()) * 10 ** (-case.snr_db / 10)
    y = unseen @ A.T + noise**0.5 * torch.tensor(rng.normal(size=(UNSEEN, case.rows)))
    started = time.process_time()
    net = train_automatically(A, seen, noise, progress=False).network
    seconds = time.process_time() - started
    with torch.no_grad():
        linear, chosen = (nmse_db(e, unseen) for e in (best_linear(A, y, noise, seen), net(y)))
    assert net.recipe is not None
    sizes = f"{case.rows}×{x.shape[1]} | {case.examples} | {case.snr_db:g}"
    return f"{sizes} | {net.recipe['choice']} | {linear:.1f} | {chosen:.1f} | {seconds:.0f}"


if __name__ == "__main__":
    print("| signals | A | examples | SNR | chosen | linear | trained | CPU seconds |")
    print("| --- " * 8 + "|")
    for name in sys.argv[1:] or CASES:
        print(f"| {name} | {measure(CASES[name])} |", flush=True)
