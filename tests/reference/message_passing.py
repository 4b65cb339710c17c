"""AMP and VAMP for one signal in plain NumPy, as the papers write them: no SVD and no guards."""

import numpy as np


def bernoulli_gaussian(density, variance, average=np.mean):
    def denoise(r, t):
        dimensions = 2 if np.iscomplexobj(r) else 1

        def log_normal(v):
            return -dimensions / 2 * (np.log(v) + abs(r) ** 2 / v)

        slab = np.log(density) + log_normal(variance + t)
        active = np.exp(slab - np.logaddexp(slab, np.log(1 - density) + log_normal(t)))
        gain = variance / (variance + t)
        mean = active * gain * r
        second_moment = active * (gain * t + abs(gain * r) ** 2)
        return mean, average(second_moment - abs(mean) ** 2) / t

    return denoise


def soft_threshold(threshold):
    def denoise(r, t):
        kept = np.maximum(1 - threshold * np.sqrt(t) / abs(r), 0)
        slope = (kept > 0) * ((1 + kept) / 2 if np.iscomplexobj(r) else 1)
        return r * kept, np.mean(slope)

    return denoise


def amp(A, y, denoise, depth, damping=1.0):
    rows, columns = A.shape
    x, z, estimates = np.zeros(columns), y, []
    for _ in range(depth):
        new_x, alpha = denoise(x + A.conj().T @ z, np.mean(abs(z) ** 2))
        new_z = y - A @ new_x + alpha * columns / rows * z
        x, z = x + damping * (new_x - x), z + damping * (new_z - z)
        estimates.append(x)
    return np.array(estimates)


def amp_by_entry(A, y, density, noise_variance, depth, damping=1.0):
    """Rangan's GAMP for Gaussian noise. A noise variance of None is fitted in each layer."""
    squares, denoise = abs(A) ** 2, bernoulli_gaussian(density, 1.0, lambda each: each)
    x, vx = np.zeros(A.shape[1]), np.full(A.shape[1], np.sum(abs(y) ** 2) / squares.sum())
    noise = noise_variance or 0.01 * np.mean(abs(y) ** 2)
    point, s, vs, estimates = 0, 0, 0, []
    for _ in range(depth):
        vp = squares @ vx
        p = A @ x - vp * s
        if noise_variance is None:
            noise = max(np.average(abs(y - p) ** 2 - vp, weights=(vp + noise) ** -2), noise / 4)
        point = point + damping * (x - point)
        s, vs = s + damping * ((y - p) / (vp + noise) - s), vs + damping * (1 / (vp + noise) - vs)
        vr = 1 / (squares.T @ vs)
        x, slope = denoise(point + vr * (A.conj().T @ s), vr)
        vx = vr * slope
        estimates.append(x)
    return np.array(estimates)


def lmmse(A, y, noise_variance, r, t):
    gram = t * A @ A.conj().T + noise_variance * np.eye(len(A))
    gain = t * A.conj().T @ np.linalg.inv(gram)
    return r + gain @ (y - A @ r), 1 - np.trace(gain @ A).real / A.shape[1]


def onsager(estimate, alpha, r, t):
    return (estimate - alpha * r) / (1 - alpha), t * alpha / (1 - alpha)


def vamp(A, y, denoise, noise_variance, depth, first_variance=None, start=None, damping=1.0):
    r2, t2, estimates = np.zeros(A.shape[1]), first_variance, []
    for layer in range(depth):
        from_start = layer == 0 and start is not None
        r1, t1 = start if from_start else onsager(*lmmse(A, y, noise_variance, r2, t2), r2, t2)
        estimate, alpha = denoise(r1, t1)
        new_r, new_t = onsager(estimate, alpha, r1, t1)
        if not from_start:
            new_r = r2 + damping * (new_r - r2)
            new_t = (np.sqrt(t2) + damping * (np.sqrt(new_t) - np.sqrt(t2))) ** 2
        r2, t2 = new_r, new_t
        estimates.append(estimate)
    return np.array(estimates)
