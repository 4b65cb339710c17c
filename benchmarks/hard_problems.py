"""Matrices and signals that break message passing: the standard problem with one change each.

The standard problem has a 250×500 Gaussian matrix with unit columns on average, 10% non-zero
Gaussian entries, and a signal-to-noise ratio of 40 dB.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.fft

M, N = 250, 500


def gaussian(rng, rows=M, columns=N):
    return rng.standard_normal((rows, columns)) / np.sqrt(rows)


def normalized(matrix):
    return matrix * np.sqrt(matrix.shape[1]) / np.linalg.norm(matrix)


def conditioned(number):
    def draw(rng):
        left, _, right = np.linalg.svd(gaussian(rng), full_matrices=False)
        return normalized(left * np.geomspace(1, 1 / number, M) @ right)

    return draw


def correlated(neighbours):
    distance = abs(np.arange(N)[:, None] - np.arange(N))
    return lambda rng: gaussian(rng) @ np.linalg.cholesky(neighbours**distance).T


def binary(share):
    return lambda rng: (rng.random((M, N)) < share) / np.sqrt(M * share * (1 - share))


def uneven(span):
    return lambda rng: normalized(gaussian(rng) * np.geomspace(1, span, N))


def blur(width, step=1):
    distance = np.arange(0, N, step)[:, None] - np.arange(N)
    return lambda rng: normalized(np.exp(-(distance**2) / (2 * width**2)))


def box(rng):
    return normalized(1.0 * (abs(np.arange(0, N, 2)[:, None] - np.arange(N)) <= 3))


def cosines(choose):
    return lambda rng: normalized(scipy.fft.dct(np.eye(N), norm="ortho", axis=0)[choose(rng)])


def replaced(first_ten):
    def draw(rng):
        matrix = gaussian(rng)
        matrix[:, :10] = first_ten(matrix)
        return matrix

    return draw


def sparse(density):
    return lambda rng, shape: rng.standard_normal(shape) * (rng.random(shape) < density)


def power_law(exponent):
    def draw(rng, shape):
        sizes = np.broadcast_to(np.arange(1, shape[1] + 1) ** -exponent, shape)
        return 7 * rng.permuted(sizes, axis=1) * rng.choice([-1, 1], shape)

    return draw


def spikes_on_a_floor(rng, shape):
    return rng.standard_normal(shape) * np.where(rng.random(shape) < 0.02, 2, 0.14)


class Problem(NamedTuple):
    matrix: Callable = gaussian
    signals: Callable = sparse(0.1)
    noise_variance: float = 2e-5

    def draw(self, count, seed=0):
        """A and y in float32, and x. Signals that are all zero have no NMSE and are left out."""
        rng = np.random.default_rng(seed)
        A = self.matrix(rng).astype(np.float32)
        x = self.signals(rng, (count, A.shape[1]))
        x = x[x.any(1)]
        noise = np.sqrt(self.noise_variance) * rng.standard_normal((len(x), len(A)))
        return A, x, (x @ A.T + noise).astype(np.float32)


PROBLEMS = {
    "standard": Problem(),
    "no noise": Problem(noise_variance=0),
    "80 dB": Problem(noise_variance=2e-9),
    "20 dB": Problem(noise_variance=2e-3),
    "10 dB": Problem(noise_variance=2e-2),
    "0 dB": Problem(noise_variance=0.2),
    "condition number 1e3": Problem(conditioned(1e3)),
    "condition number 1e6": Problem(conditioned(1e6)),
    "0/1, half ones": Problem(binary(0.5)),
    "0/1, 3% ones": Problem(binary(0.03)),
    "column norms span 10": Problem(uneven(10)),
    "column norms span 1e3": Problem(uneven(1e3)),
    "columns correlated 0.9": Problem(correlated(0.9)),
    "columns correlated 0.99": Problem(correlated(0.99)),
    "rank 150": Problem(lambda rng: normalized(gaussian(rng, M, 150) @ gaussian(rng, 150, N))),
    "N = 64": Problem(lambda rng: gaussian(rng, 32, 64)),
    "N = 24": Problem(lambda rng: gaussian(rng, 12, 24)),
    "300×100, dense x": Problem(lambda rng: gaussian(rng, 300, 100), sparse(1.0)),
    "random cosines": Problem(cosines(lambda rng: rng.permutation(N)[:M])),
    "lowest 200 cosines": Problem(cosines(lambda rng: np.arange(200))),
    "running sum": Problem(lambda rng: normalized(np.tri(300))),
    "every other entry": Problem(lambda rng: np.eye(N)[::2]),
    "blur of width 1": Problem(blur(1)),
    "blur of width 1.5": Problem(blur(1.5)),
    "blur of width 2": Problem(blur(2)),
    "blur of width 4, 2% non-zero": Problem(blur(4), sparse(0.02)),
    "box blur, subsampled": Problem(box, sparse(0.05)),
    "10 duplicate columns": Problem(replaced(lambda A: A[:, 10:20])),
    "10 near duplicates": Problem(replaced(lambda A: A[:, 10:20] + 1e-3 * A[:, :10])),
    "10 zero columns": Problem(replaced(lambda A: 0)),
    "density 0.28": Problem(signals=sparse(0.28)),
    "density 0.45": Problem(signals=sparse(0.45)),
    "20% ones": Problem(signals=lambda rng, shape: 1.0 * (rng.random(shape) < 0.2)),
    "power law, exponent 1.2": Problem(signals=power_law(1.2)),
    "power law, exponent 0.7": Problem(signals=power_law(0.7)),
    "spikes on a dense floor": Problem(signals=spikes_on_a_floor),
}


def nmse(estimate, x):
    """Each signal's ‖x̂ − x‖² / ‖x‖²."""
    return (abs(np.asarray(estimate) - x) ** 2).sum(-1) / (abs(x) ** 2).sum(-1)


def decibels(ratio):
    return 10 * np.log10(ratio)
