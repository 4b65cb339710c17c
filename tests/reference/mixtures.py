"""The posterior mean under a Gaussian mixture over vectors, straight from Bayes' rule."""

import numpy as np
from scipy.special import softmax


def posterior_mean(A, y, noise_variance, weights, means, covariances):
    """E[x | y] for one y = A x + w."""
    half = 1.0 if np.iscomplexobj(y) else 0.5
    logits, estimates = [], []
    for weight, mean, covariance in zip(weights, means, covariances, strict=True):
        S = A @ covariance @ A.conj().T + noise_variance * np.eye(len(A))
        residual = y - A @ mean
        solved = np.linalg.solve(S, residual)
        energy = np.vdot(residual, solved).real + np.linalg.slogdet(S)[1]
        logits.append(np.log(weight) - half * energy)
        estimates.append(mean + covariance @ A.conj().T @ solved)
    return softmax(logits) @ np.array(estimates)


def random_mixture(length, count, is_complex=False, rank=None, seed=0):
    """(weights, means, covariances). With a rank, the other eigenvalues are all 0.1."""
    rng = np.random.default_rng(seed)

    def normal(*shape):
        return rng.normal(size=shape) + (1j * rng.normal(size=shape) if is_complex else 0)

    factors = normal(count, length, rank or length) / 2
    covariances = factors @ factors.conj().transpose(0, 2, 1) + 0.1 * np.eye(length)
    return rng.dirichlet(5 * np.ones(count)), normal(count, length) / 2, covariances
