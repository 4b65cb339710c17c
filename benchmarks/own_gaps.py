"""The cost of gaps that differ from signal to signal, under a learned prior.

python benchmarks/own_gaps.py

Each figure is the least CPU time of three calls of `reconstruct` on one thread, for 100 signals of
length 256 with a fifth of y missing and the noise not given.
"""

import time

import torch

import unrolled_vamp as uvamp
from unrolled_vamp.tasks.signals.levels import levels_of

COUNT, LENGTH = 100, 256


def mixture(components: int) -> uvamp.LearnedPrior:
    lags = (torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)).abs()
    covariances = torch.stack([(0.98 - 0.1 * k) ** lags for k in range(components)])
    means = torch.randn(components, LENGTH, generator=torch.manual_seed(0))
    model = uvamp.VectorMixture.from_covariances(torch.ones(components), means, covariances)
    return uvamp.LearnedPrior(model, levels=levels_of(model.sample(200, 0)))


def seconds(A: torch.Tensor, y: torch.Tensor, prior: uvamp.LearnedPrior) -> float:
    started = time.process_time()
    uvamp.reconstruct(A, y, prior=prior)
    return time.process_time() - started


if __name__ == "__main__":
    torch.set_num_threads(1)
    priors = {"a Gaussian": mixture(1), "a mixture of four": mixture(4)}
    matrices = {
        "identity": torch.eye(LENGTH),
        "128 Gaussian rows": uvamp.IIDGaussian(128, LENGTH).sample(0).float(),
    }
    print("| prior | A | one mask | each signal's own gaps |\n" + "| --- " * 4 + "|")
    for name, prior in (priors | {"`ecg`'s CNN": uvamp.load("ecg").denoiser}).items():
        for label, A in matrices.items():
            generator = torch.manual_seed(1)
            y = prior.sample(COUNT, 1) @ A.T + 0.02 * torch.randn(
                COUNT, len(A), generator=generator
            )
            is_gap = torch.rand(y.shape, generator=generator) < 0.2
            shared, own = (
                min(seconds(A, y.masked_fill(gaps, torch.nan), prior) for _ in range(3))
                for gaps in (is_gap[0], is_gap)
            )
            print(f"| {name} | {label} | {shared:.2f} | {own:.2f} |", flush=True)
