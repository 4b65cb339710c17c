"""Problems for ``robustness.py sweep``: each kind of operator with each kind of prior and sensor.

The kinds in ``HELD_OUT`` played no part in the design of the error estimate. The learned prior gets
real heartbeats, and needs UNROLLED_VAMP_DATA.
"""

import numpy as np
import scipy.fft
import scipy.linalg
import torch
from verdicts import real

import unrolled_vamp as uvamp

M, N, SNR_DB = 128, 256, 35
DISTANCE = np.arange(N)[:, None] - np.arange(N)


def gaussian(rng):
    return rng.standard_normal((M, N))


def some(rng, rows):
    return rows[np.sort(rng.permutation(len(rows))[:M])]


def zero_sum(rng):
    matrix = gaussian(rng)
    return matrix - matrix.mean(1, keepdims=True)


def three_a_column(rng):
    return gaussian(rng) * (rng.random((M, N)).argsort(0) < 3)


def tomography(rng):
    scanner = uvamp.Radon((16, 16), np.arange(0, 180, 22.5))
    return scanner(torch.eye(N).reshape(N, 16, 16)).flatten(1).T.numpy()


OPERATORS = {
    "Gaussian": gaussian,
    "zeros and ones": lambda rng: 1.0 * (gaussian(rng) > 0),
    "rows that sum to zero": zero_sum,
    "correlated columns": lambda rng: gaussian(rng) @ np.linalg.cholesky(0.9 ** abs(DISTANCE)).T,
    "three entries a column": three_a_column,
    "coupled blocks": lambda rng: gaussian(rng) * (abs(DISTANCE[::2]) < 40),
    "random cosines": lambda rng: some(rng, scipy.fft.dct(np.eye(N), norm="ortho", axis=0)),
    "lowest cosines": lambda rng: scipy.fft.dct(np.eye(N), norm="ortho", axis=0)[:M],
    "half of the samples": lambda rng: some(rng, np.eye(N)),
    "a gap of 16": lambda rng: np.delete(np.eye(N), range(60, 76), 0),
    "every other sample": lambda rng: np.eye(N)[::2],
    "blur": lambda rng: np.exp(-(DISTANCE**2) / 2),
}
HELD_OUT = {
    "Hadamard rows": lambda rng: some(rng, 1.0 * scipy.linalg.hadamard(N)),
    "random filter": lambda rng: scipy.linalg.circulant(rng.standard_normal(N))[:M],
    "uneven rows": lambda rng: gaussian(rng) * np.geomspace(1, 100, M)[:, None],
    "echoes": lambda rng: (0.8 ** abs(DISTANCE) * np.cos(DISTANCE) * (DISTANCE >= 0))[::2],
    "tomography, 8 views": tomography,
}

PRIOR = uvamp.BernoulliGaussian(0.08)


def assessed(denoiser, **options):
    def method(A, y, noise, sensor):
        net = uvamp.VAMP(A, denoiser(), noise, likelihood=sensor, **options)
        return uvamp.assess(net, y)

    return method


FIXED = assessed(lambda: PRIOR, depth=30, damping=0.7)
# Each entry is a method, and a sensor for measurements of the given power and noise variance.
METHODS = {
    "scalar prior": (FIXED, None),
    "self-tuned prior": (assessed(lambda: PRIOR, depth=40, self_tuning=True), None),
    "shrinker": (assessed(lambda: uvamp.SoftThreshold(1.3), depth=30, damping=0.7), None),
    "learned prior": (assessed(lambda: uvamp.load("ecg").denoiser), None),
    "reconstruct": (lambda A, y, noise, sensor: uvamp.reconstruct(A, y), None),
    "5 bits": (FIXED, lambda power, noise: uvamp.Quantizer.for_variance(5, power, noise)),
    "clipping": (FIXED, lambda power, noise: uvamp.Clipping(power**0.5, noise_variance=noise)),
    "outliers": (FIXED, lambda power, noise: uvamp.Outliers(noise, 0.05, 10 * power)),
}


def run(matrix, name, count, seed):
    """The true signals, and the result of this method under this kind of matrix."""
    rng, (method, make_sensor) = np.random.default_rng(seed), METHODS[name]
    A = matrix(rng)
    A = (A * N**0.5 / np.linalg.norm(A)).astype(np.float32)
    x = real("ECG", count) if name == "learned prior" else PRIOR.sample((count, N), seed).numpy()
    z = (x @ A.T).astype(np.float32)
    power = float(np.mean(z**2))
    noise = power * 10 ** (-SNR_DB / 10)
    sensor = make_sensor and make_sensor(power, noise)
    return x, method(A, (sensor or uvamp.GaussianNoise(noise)).sample(z, seed), noise, sensor)
