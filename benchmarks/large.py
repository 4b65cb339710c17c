"""``reconstruct`` on matrices that it does not factorize, with nothing known.

python benchmarks/large.py [dense thin coupled transform hard table] [--baseline FOLDER]

FOLDER is a checkout of another version. Each problem runs in a process of its own, once with each
version, so that the peak memory is its own.
"""

import argparse
import os
import resource
import subprocess
import sys
import time
import warnings

import numpy as np
import scipy.sparse
import torch
from hard_problems import PROBLEMS, decibels, nmse, sparse

import unrolled_vamp as uvamp

SNR = 1e4


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def measured(rng, z, snr=SNR):
    return (z + np.sqrt(np.mean(z**2) / snr) * rng.standard_normal(z.shape)).astype(np.float32)


def report(name, A, x, y, **options):
    uvamp.reconstruct(np.eye(2), np.ones(2))  # This loads the code.
    start, memory = time.process_time(), peak_megabytes()
    try:
        result = uvamp.reconstruct(A, y, **options)
    except uvamp.InputError as error:
        return print(f"{name}: refused. {error}")
    seconds, error = time.process_time() - start, nmse(result.estimate, x)
    claim = result.variance.sum(-1).numpy() / np.square(x).sum(-1)
    reliable = result.reliable.numpy()
    print(
        f"{name}: {decibels(error.mean()):.1f} dB, claims {decibels(claim.mean()):.1f} dB; "
        f"{reliable.sum()} of {len(x)} reliable, {(reliable & (error > 0.1)).sum()} of them "
        "failures; "
        f"{result.iterations.float().mean():.0f} layers, {seconds:.1f} CPU-s, "
        f"{peak_megabytes() - memory:.0f} MB more",
        flush=True,
    )


def dense(rng):
    A = rng.standard_normal((4000, 16000), np.float32)
    A /= np.sqrt(4000)
    x = sparse(0.05)(rng, (4, 16000)).astype(np.float32)
    report(f"dense, {A.nbytes / 2**20:.0f} MB", A, x, measured(rng, x @ A.T))


def thin_matrix(rng, rows, columns, count):
    """So many Gaussian entries in each column, at random rows."""
    places = rng.integers(rows, size=columns * count), np.arange(columns).repeat(count)
    values = rng.standard_normal(columns * count) / count**0.5
    return scipy.sparse.csr_array((values, places), (rows, columns), np.float32)


def thin(rng):
    for count in 10, 5, 4:
        A, x = thin_matrix(rng, 10_000, 20_000, count), sparse(0.1)(rng, (4, 20_000))
        for snr in SNR, 2 * SNR:
            name = f"{count} non-zeros a column, SNR {decibels(snr):.0f} dB"
            report(name, A, x, measured(rng, x @ A.T, snr))


def coupled_problem(rng, count):
    """A band of Gaussian blocks, each column block under three row blocks."""
    blocks, width, rows, columns = 10, 3, 38, 80
    band = sum(np.eye(blocks + width - 1, blocks, -shift) for shift in range(width))
    deviations = np.kron(np.sqrt(band / (width * rows)), np.ones((rows, columns)))
    A = (deviations * rng.standard_normal(deviations.shape)).astype(np.float32)
    x = sparse(0.35)(rng, (count, blocks * columns))
    return A, x, (x @ A.T + 1e-3 * rng.standard_normal((count, len(A)))).astype(np.float32)


def coupled(rng):
    report("coupled", *coupled_problem(rng, 16))


def transform(rng):
    A, c = uvamp.ScrambledHadamard(2**20, 0.25), sparse(0.05)(rng, (1, 2**20))
    report("Hadamard, N = 2²⁰", A, c, measured(rng, A(c).numpy()))


def hard(rng, count=8):
    """The hard small problems, forced to go without a factorization."""
    from unrolled_vamp.tasks.sparse import named_prior

    named_prior.is_small = named_prior.repays_factorization = lambda *_: False
    for name in os.environ.get("PROBLEMS", ";".join(PROBLEMS)).split(";"):
        report(name, *PROBLEMS[name].draw(count))


def table(rng):
    X = scipy.sparse.random_array((22_000, 50_000), density=0.002, rng=rng, format="csr")
    y = 3 + measured(rng, X @ sparse(0.01)(rng, 50_000), 10)
    start, memory = time.process_time(), peak_megabytes()
    model = uvamp.VAMPRegressor().fit(X[:20_000], y[:20_000])
    mean, deviation = model.predict(X[20_000:], return_std=True)
    print(
        f"table: R² {model.score(X[20_000:], y[20_000:]):.3f} on new rows, claims "
        f"{model.loo_score_:.3f}; {np.mean(abs(y[20_000:] - mean) < 1.96 * deviation):.1%} in the "
        f"band; {time.process_time() - start:.1f} CPU-s, {peak_megabytes() - memory:.0f} MB more"
    )


RUNS = {run.__name__: run for run in (dense, thin, coupled, transform, hard, table)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(RUNS))
    parser.add_argument("--baseline")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    if len(given.names) == 1 and not given.baseline:
        torch.set_num_threads(1)
        warnings.simplefilter("ignore")
        sys.exit(RUNS[given.names[0]](np.random.default_rng(given.seed)))
    for name in given.names:
        command = [sys.executable, __file__, name, f"--seed={given.seed}"]
        subprocess.run(command, check=True)
        if given.baseline and name != "hard":
            print("  baseline:", flush=True)
            subprocess.run(command, env=os.environ | {"PYTHONPATH": given.baseline}, check=False)
