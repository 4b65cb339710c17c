"""What training picks for many kinds of signal, and how it does on unseen ones.

python benchmarks/own_data.py [NAME ...]

`ecg`, `ecg-blind` and `speech` learn one prior each, from the folder $UNROLLED_VAMP_DATA, which
docs/benchmarks.md describes. The other names are generated signals under one matrix.
"""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.fft
import torch
from sklearn.datasets import load_digits

import unrolled_vamp as uvamp
from unrolled_vamp.evaluation.measured import nmse_db
from unrolled_vamp.tasks.signals.training.learning import train_automatically
from unrolled_vamp.theory.baselines import best_linear

Random = np.random.Generator
UNSEEN = 300
REAL = ("ecg", "ecg-blind", "speech")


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


@torch.no_grad()
def judge(
    prior: uvamp.LearnedPrior, A: torch.Tensor, seen: torch.Tensor, x: torch.Tensor, noise: float
) -> str:
    net = uvamp.VAMP(A, prior, noise)
    y = uvamp.GaussianNoise(noise).sample(net.operator(x), torch.manual_seed(0))
    errors = torch.tensor([nmse_db(estimate, x) for estimate in net.estimates(y)])
    gaps = (errors - uvamp.state_evolution(net, x).nmse_db).abs()
    result, unknown = uvamp.assess(net, y), uvamp.reconstruct(A, y, prior=prior)
    squares = (result.estimate - x).square()
    own_gap = (10 * (result.variance.sum(1) / squares.sum(1)).log10()).abs().median()
    covered = (squares <= 1.96**2 * result.variance).double().mean()
    return (
        f"{nmse_db(best_linear(A, y, noise, seen), x):.1f} | {errors[-1]:.1f} | {gaps.max():.1f}, "
        f"{gaps[-1]:.1f} | {own_gap:.1f} | {covered:.1%} | {nmse_db(unknown.estimate, x):.1f}"
    )


def measure_real(name: str) -> None:
    folder = Path(os.environ["UNROLLED_VAMP_DATA"])
    if name == "speech":
        seen, unseen = (np.load(folder / "speech.npz")[part] for part in ("train", "test"))
    else:
        seen = np.load(folder / "ecg/train.npz")["x"]
        unseen = np.load(folder / "ecg/test-signals.npy")
    seen, unseen = torch.tensor(seen).float(), torch.tensor(unseen).float()
    problems = {}
    for rows in (64,) if name == "ecg-blind" else (32, 64, 128):
        A = uvamp.IIDGaussian(rows, 256).sample(0).float()
        noise = 1e-4 * float((unseen @ A.T).square().mean()) if name == "speech" else 4e-5
        problems[f"Gaussian, {rows} rows"] = A, noise
    if name == "ecg":
        zeros_and_ones = np.loadtxt(folder / "ecg/matrix.csv", delimiter=",")
        problems["0/1, 64 rows"] = torch.tensor(zeros_and_ones).float(), 4e-4
    started = time.process_time()
    if name == "ecg-blind":
        y = uvamp.GaussianNoise(noise).sample(seen @ A.T, torch.manual_seed(1))
        prior = uvamp.learn_prior(measurements=y, operator=A, noise_variance=noise, progress=False)
    else:
        prior = uvamp.learn_prior(seen, progress=False)
    seconds, recipe = time.process_time() - started, prior.recipe or {}
    result = recipe["result"]
    print(
        f"\n{name}: {recipe['choice']} in {seconds:.0f} CPU seconds, {result['error_name']} "
        f"{result['nmse_db'][-1]:.1f} dB"
    )
    print("| A | linear | VAMP | gap to SE: any layer, last | own gap | covered | noise found |")
    print("| --- " * 7 + "|")
    for label, (A, noise) in problems.items():
        print(f"| {label} | {judge(prior, A, seen, unseen, noise)} |", flush=True)


if __name__ == "__main__":
    names = sys.argv[1:] or [*CASES, *REAL]
    if generated := [name for name in names if name not in REAL]:
        print("| signals | A | examples | SNR | chosen | linear | trained | CPU seconds |")
        print("| --- " * 8 + "|")
    for name in generated:
        print(f"| {name} | {measure(CASES[name])} |", flush=True)
    for name in filter(REAL.__contains__, names):
        measure_real(name)
