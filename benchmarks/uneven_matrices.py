"""AMP with a variance for each entry, on sparse and spatially coupled matrices.

It prints the error beside what `assess` claims, and beside the textbook's AMP and VAMP. Then it
shows at how few non-zeros a column state evolution stops holding. `--quick` leaves out VAMP.
"""

import sys
import time
import warnings

import numpy as np
import torch
from scipy import sparse

import unrolled_vamp as uvamp


def sparse_matrix(rows, columns, count, seed=0):
    """``count`` Gaussian non-zeros in each column, at random places."""
    rng = np.random.default_rng(seed)
    places = rng.integers(rows, size=columns * count), np.arange(columns).repeat(count)
    values = rng.normal(size=columns * count) / count**0.5
    return sparse.csr_matrix((values, places), (rows, columns))


def coupled_matrix(blocks, rows, columns, seed=0, width=3):
    """A band of Gaussian blocks of this size, with each column under ``width`` of them."""
    band = sum(np.eye(blocks + width - 1, blocks, -shift) for shift in range(width))
    deviations = np.kron(band, np.ones((rows, columns))) / (width * rows) ** 0.5
    return deviations * np.random.default_rng(seed).normal(size=deviations.shape)


def measured(A, prior, noise_variance, count, seed=0):
    """Signals from the prior, and their measurements."""
    x = prior.sample((count, A.shape[1]), seed)
    noise = np.random.default_rng(seed).normal(size=(count, A.shape[0]))
    return x, torch.tensor((A @ x.numpy().T).T + noise_variance**0.5 * noise).float()


def median_db(errors, x):
    return float(10 * (errors.sum(-1) / x.square().sum(-1)).median().log10())


def compare(name, A, density, noise_variance, count):
    prior = uvamp.BernoulliGaussian(density)
    x, y = measured(A, prior, noise_variance, count)
    net, began = uvamp.AMP(A, prior), time.process_time()
    errors, seconds = (net(y) - x).square(), time.process_time() - began
    result = uvamp.assess(net, y)
    is_inside = (errors < 1.96**2 * result.variance)[x != 0].float().mean()
    stuck = int((errors.sum(1) > 1e-3 * x.square().sum(1)).sum())
    others = {"textbook AMP": uvamp.AMP(A, prior, net.depth, balance=False)}
    if "--quick" not in sys.argv:
        others["VAMP"] = uvamp.VAMP(A, prior, noise_variance, 100, damping=0.5)
    print(
        f"{name}: {median_db(errors, x):.1f} dB in {seconds:.1f} s",
        f"claims {median_db(result.variance, x):.1f}",
        f"its 95% bands hold {is_inside:.0%} of the non-zeros",
        f"{stuck} of {count} above -30 dB, {int((~result.reliable).sum())} flagged",
        *(f"{key} {median_db((other(y) - x).square(), x):.1f}" for key, other in others.items()),
        sep="; ",
        flush=True,
    )


def largest_gap(count, damping):
    """Over 30 layers, how far a run gets from state evolution under a dense Gaussian matrix."""
    prior, A = uvamp.BernoulliGaussian(0.2), sparse_matrix(10_000, 20_000, count)
    x, y = measured(A, prior, 2e-5, 4)
    net = uvamp.AMP(None, prior, 30, damping=damping)
    run = torch.tensor([median_db((each - x).square(), x) for each in net.estimates(y, A)])
    gaps = run - uvamp.state_evolution(net, prior, 2e-5, uvamp.IIDGaussian(100, 200)).nmse_db
    return float(gaps.abs().max())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    for count in (10, 5, 4):
        compare(f"{count} non-zeros", sparse_matrix(10_000, 20_000, count), 0.1, 1e-5, 4)
    compare("coupled, 456×800", coupled_matrix(10, 38, 80), 0.35, 1e-6, 64)
    compare("coupled, 1824×3200", coupled_matrix(10, 152, 320), 0.35, 1e-6, 16)
    for count in (5, 10, 20, 30, 60):
        print(f"{count} non-zeros, undamped: {largest_gap(count, 1.0):.1f} dB from the theory")
