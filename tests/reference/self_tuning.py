"""Damped EM-VAMP with a Bernoulli-Gaussian prior for real signals, in plain NumPy."""

import numpy as np
from scipy.special import expit, logit


def self_tuning_vamp(A, y, iterations):
    """The estimates for the rows of y, on unit columns and at unit scale, after so many steps."""
    A, y = np.asarray(A, float), np.asarray(y, float)
    norms, scale = np.linalg.norm(A, axis=0), np.sqrt((y**2).mean(1, keepdims=True))
    U, s, Vt = np.linalg.svd(A / norms, full_matrices=False)
    kept = s > 1e-6 * s[0]
    U, s, Vt, y = U[:, kept], s[kept], Vt[kept], y / scale
    (M, N), R = A.shape, len(s)

    def total(field):
        return field.sum(-1, keepdims=True)

    rotated = y @ U
    outside = total((y - rotated @ U.T) ** 2)
    r2, t2, noise, density = np.zeros((len(y), N)), M / N, 0.01, R / (4 * N)
    slab = t2 / density
    for iteration in range(iterations):
        e = rotated - s * (r2 @ Vt.T)
        if iteration:
            h = noise / (s**2 * t2 + noise)
            noise = (total((h * e) ** 2) + outside) / (total(h) + M - R)
        d = s * t2 / (s**2 * t2 + noise)
        alpha = 1 - total(d * s) / N
        r1, t1 = (r2 + (d * e) @ Vt - alpha * r2) / (1 - alpha), t2 * alpha / (1 - alpha)
        gain = slab / (slab + t1)
        mean = gain * r1
        active = expit(logit(density) - np.log1p(slab / t1) / 2 + r1 * mean / (2 * t1))
        x = active * mean
        alpha = np.clip(total(active * (gain * t1 + (1 - active) * mean**2)) / N / t1, 1e-4, 0.95)
        density = np.clip(total(active) / N, 1 / N, 1 - 1 / N)
        slab = total(active * (mean**2 + gain * t1)) / total(active)
        r2 = (r2 + (x - alpha * r1) / (1 - alpha)) / 2
        t2 = ((np.sqrt(t2) + np.sqrt(t1 * alpha / (1 - alpha))) / 2) ** 2
    return x * scale / norms
