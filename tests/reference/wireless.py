"""Plain NumPy detectors and generalized VAMP, one problem at a time."""

import itertools

import numpy as np
from scipy.special import log_expit, logsumexp
from scipy.stats import truncnorm


def log_prior(labels, prior):
    """The log-probability of each row of ``labels``, under its columns' a-priori LLRs."""
    return log_expit((1 - 2 * labels) * prior).sum(-1)


def llrs(scores, labels, prior):
    """The extrinsic LLR of each column of ``labels``, from the log-likelihood of each row."""
    ratios = []
    for k, bit in enumerate(labels.T):
        total = scores + log_prior(np.delete(labels, k, 1), np.delete(prior, k))
        ratios.append(logsumexp(total[bit == 0]) - logsumexp(total[bit == 1]))
    return np.array(ratios)


def moments(points, labels, prior):
    shares = np.exp(log_prior(labels, prior[:, None]))
    mean = shares @ points
    return mean, (shares * abs(points - mean[:, None]) ** 2).sum(1)


def exhaustive(H, y, prior, points, labels, noise_variance):
    choices = np.array(list(itertools.product(range(len(points)), repeat=H.shape[1])))
    scores = -(abs(y - points[choices] @ H.T) ** 2).sum(1) / noise_variance
    bits = labels[choices].reshape(len(choices), -1)
    return llrs(scores, bits, prior.ravel()).reshape(prior.shape)


def lmmse(H, y, prior, points, labels, noise_variance):
    """For each sender: cancel the others' means, and take the rest of them as Gaussian noise."""
    mean, variance = moments(points, labels, prior)
    ratios = []
    for n, column in enumerate(H.T):
        others = np.delete(H, n, 1)
        noise = others * np.delete(variance, n) @ others.conj().T + noise_variance * np.eye(len(H))
        residuals = y - others @ np.delete(mean, n) - points[:, None] * column
        scores = -(residuals.conj() * np.linalg.solve(noise, residuals.T).T).real.sum(1)
        ratios.append(llrs(scores, labels, prior[n]))
    return np.array(ratios)


def expectation_propagation(H, y, prior, points, labels, noise_variance, depth):
    """Each layer's posterior mean, with sites in natural parameters."""
    mean, variance = moments(points, labels, prior)
    precision, shift = 1 / variance, mean / variance
    for heat in np.linspace(min(H.shape[1] / len(H), 1), 0, depth):
        covariance = np.linalg.inv(H.conj().T @ H / noise_variance + np.diag(precision))
        mean = covariance @ (H.conj().T @ y / noise_variance + shift)
        variance = np.diag(covariance).real
        t = 1 / (1 / variance - precision)
        r = t * (mean / variance - shift)
        scores = -(abs(r[:, None] - points) ** 2) / ((1 + heat) * t[:, None])
        scores += log_prior(labels, prior[:, None])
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
