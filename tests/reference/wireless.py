"""Plain NumPy detectors and generalized VAMP, one problem at a time."""

import itertools

import numpy as np
from scipy.special import logsumexp
from scipy.stats import truncnorm


def llrs(scores, labels):
    """log P(0) / P(1) of each column of ``labels``, from the log-probability of each row."""
    return np.array([logsumexp(scores[b == 0]) - logsumexp(scores[b == 1]) for b in labels.T])


def exhaustive(H, y, points, labels, noise_variance):
    choices = np.array(list(itertools.product(range(len(points)), repeat=H.shape[1])))
    scores = -(abs(y - points[choices] @ H.T) ** 2).sum(1) / noise_variance
    return llrs(scores, labels[choices].reshape(len(choices), -1)).reshape(H.shape[1], -1)


def lmmse(H, y, points, labels, noise_variance):
    equalizer = H.conj().T @ np.linalg.inv(H @ H.conj().T + noise_variance * np.eye(len(H)))
    gains = np.diag(equalizer @ H).real
    scores = -(abs((equalizer @ y / gains)[:, None] - points) ** 2) / (1 / gains - 1)[:, None]
    return np.array([llrs(row, labels) for row in scores])


def expectation_propagation(H, y, points, noise_variance, depth):
    """Each layer's posterior mean, with sites in natural parameters."""
    precision, shift = np.ones(H.shape[1]), np.zeros(H.shape[1], complex)
    for heat in np.linspace(min(H.shape[1] / len(H), 1), 0, depth):
        covariance = np.linalg.inv(H.conj().T @ H / noise_variance + np.diag(precision))
        mean = covariance @ (H.conj().T @ y / noise_variance + shift)
        variance = np.diag(covariance).real
        t = 1 / (1 / variance - precision)
        r = t * (mean / variance - shift)
        scores = -(abs(r[:, None] - points) ** 2) / ((1 + heat) * t[:, None])
        shares = np.exp(scores - logsumexp(scores, 1, keepdims=True))
        estimate = shares @ points
        scatter = (shares * abs(points - estimate[:, None]) ** 2).sum(1)
        mean = 0.7 * estimate + 0.3 * mean
        variance = np.minimum(0.7 * scatter + 0.3 * variance, 0.95 * t)
        precision = 1 / variance - 1 / t
        site = (mean / variance - r / t) / precision
        precision = np.minimum(precision, 1e3 / np.minimum(t, 1))
        shift = site * precision
        yield estimate


def generalized_vamp(A, lower, upper, density, depth):
    """Each layer's estimate of a Bernoulli-Gaussian x, given lower < A x < upper."""
    M, N = A.shape
    r, t, p, v = np.zeros(N), density, np.zeros(M), density * (A**2).sum() / M

    def extrinsic(mean, variance, value, spread):
        remaining = 1 / (1 / variance - 1 / spread)
        return remaining * (mean / variance - value / spread), remaining

    for _ in range(depth):
        z = truncnorm((lower - p) / v**0.5, (upper - p) / v**0.5, p, v**0.5)
        p, v = extrinsic(z.mean(), z.var().mean(), p, v)
        covariance = np.linalg.inv(A.T @ A / v + np.eye(N) / t)
        x = covariance @ (A.T @ p / v + r / t)
        r, t = extrinsic(x, np.trace(covariance) / N, r, t)
        p, v = extrinsic(A @ x, np.trace(A @ covariance @ A.T) / M, p, v)
        slab = density * np.exp(-(r**2) / (2 + 2 * t)) / (1 + t) ** 0.5
        active = slab / (slab + (1 - density) * np.exp(-(r**2) / (2 * t)) / t**0.5)
        estimate = active * r / (1 + t)
        variance = active * (t / (1 + t) + (r / (1 + t)) ** 2) - estimate**2
        r, t = extrinsic(estimate, variance.mean(), r, t)
        yield estimate
