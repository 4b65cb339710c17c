"""Moments of N(p, v) times a log-concave likelihood, by adaptive quadrature in 40 digits."""

import mpmath as mp


def tilted_moments(log_likelihood, p, v, knees=()):
    """E[z] − p, Var[z] / v and one minus that. The likelihood may bend sharply at ``knees``."""
    with mp.workdps(40):
        p, v = mp.mpf(p), mp.mpf(v)

        def log_density(z):
            return log_likelihood(z) - (z - p) ** 2 / (2 * v)

        low, high = -mp.mpf(1e16), mp.mpf(1e16)
        for _ in range(120):
            left, right = low + 0.49 * (high - low), low + 0.51 * (high - low)
            low, high = (low, right) if log_density(left) > log_density(right) else (left, high)
        mode, top, ends = high, log_density(high), []
        for side in (-1, 1):
            reach = mp.sqrt(200 * v)
            while log_density(mode + side * reach / 2) < top - 70:
                reach /= 2
            ends += [mode + side * reach, mode + side * reach / 4]
        edges = sorted({mode, *ends, *(k for k in knees if min(ends) < k < max(ends))})
        unit, density = edges[-1] - edges[0], mp.memoize(lambda z: mp.exp(log_density(z) - top))
        mass, first, second = (
            mp.quad(lambda z, k=k: ((z - mode) / unit) ** k * density(z), edges, maxdegree=4)
            for k in range(3)
        )
        share = (second / mass - (first / mass) ** 2) * unit**2 / v
        return float(mode - p + unit * first / mass), float(share), float(1 - share)
