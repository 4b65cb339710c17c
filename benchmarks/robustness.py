"""How accurate, how honest and how fast ``reconstruct`` is.

python benchmarks/robustness.py [problems networks real sweep calibration speed hopeless scaling]
"""

import argparse
import contextlib
import io
import multiprocessing
import resource
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import sweep as kinds
from hard_problems import PROBLEMS, Problem, decibels, gaussian, nmse
from verdicts import NETWORKS, REAL

import unrolled_vamp as uvamp
from unrolled_vamp.cli.app import main as command_line


def report(rows, count, seed):
    """A row counts apart if y cannot show the error of most of its good results."""
    print("| problem | mean dB | median dB | predicted median | failures called reliable ", end="")
    print("| good results doubted |\n" + "| --- " * 6 + "|")
    totals = {"y shows the error": np.zeros(4, int), "y cannot show it": np.zeros(4, int)}
    for name, run in rows.items():
        x, result = run(count, seed)
        error, reliable = nmse(result.estimate, x), result.reliable.numpy()
        failed, good = ~(error <= 0.1), error < 0.01
        counts = np.sum([failed & reliable, failed, good & ~reliable, good], axis=1)
        unknown = np.isin(result.verdict, [uvamp.Verdict.UNKNOWN, uvamp.Verdict.UNDETERMINED])
        is_apart = 2 * (good & unknown).sum() > good.sum()
        totals["y cannot show it" if is_apart else "y shows the error"] += counts
        levels = decibels([error.mean(), np.median(error), np.nanmedian(result.predicted_nmse)])
        row = "| {} | {:.1f} | {:.1f} | {:.1f} | {} of {} | {} of {} |"
        print(row.format(name + "*" * int(is_apart), *levels, *counts), flush=True)
    for name, counts in totals.items():
        print("| all where {} | | | | {} of {} | {} of {} |".format(name, *counts))


def problems(count, seed):
    def reconstructed(problem, count, seed):
        A, x, y = problem.draw(count, seed)
        return x, uvamp.reconstruct(A, y)

    report({name: partial(reconstructed, each) for name, each in PROBLEMS.items()}, count, seed)


def networks(count, seed):
    report(NETWORKS, count, seed)


def real(count, seed):
    report(REAL, count, seed)


def sweep(count, seed, operators=kinds.OPERATORS | kinds.HELD_OUT, methods=kinds.METHODS):
    """A cell has the failures called reliable, and the good results called reliable, of all."""
    print("| operator | " + " | ".join(methods) + " |\n" + "| --- " * (len(methods) + 1) + "|")
    for kind, matrix in operators.items():
        cells = []
        for name in methods:
            x, result = kinds.run(matrix, name, count, seed)
            error, reliable = nmse(result.estimate, x), result.reliable.numpy()
            good = error < 0.01
            cells.append(f"{sum(reliable & ~(error <= 0.1))}, {sum(good & reliable)}/{sum(good)}")
        print(f"| {kind}{'*' * (kind in kinds.HELD_OUT)} | {' | '.join(cells)} |", flush=True)


def calibration(count, seed):
    A, x, y = Problem(lambda rng: gaussian(rng, 1000, 2000)).draw(count, seed)
    lower, upper = (end.numpy() for end in uvamp.reconstruct(A, y).interval(0.95))
    inside = (lower <= x) & (x <= upper)
    print(f"95% intervals, N = 2000: {inside.mean():.1%} ({inside[x != 0].mean():.1%} of x ≠ 0)")
    A, x, y = Problem().draw(1000, seed)
    result = uvamp.reconstruct(A, y)
    gap = decibels(result.predicted_nmse.numpy() / nmse(result.estimate, x))[result.reliable]
    print(
        f"predicted NMSE: median error {np.median(abs(gap)):.2f} dB, bias {np.median(gap):.2f} dB"
    )


def speed(count, seed):
    from sklearn.linear_model import OrthogonalMatchingPursuit

    A, x, y = Problem().draw(1000, seed)

    def pursue(precompute):  # told the noise level, in the precision that it needs
        model = OrthogonalMatchingPursuit(
            tol=250 * 2e-5, fit_intercept=False, precompute=precompute
        )
        return model.fit(A.astype(float), y.T.astype(float)).coef_

    for name, method in {
        "reconstruct": lambda: uvamp.reconstruct(A, y).estimate,
        "OMP": lambda: pursue(False),
        "OMP, Gram matrix precomputed": lambda: pursue(True),
    }.items():
        times = []
        for _ in range(2):
            start = time.perf_counter()
            estimate = method()
            times.append(time.perf_counter() - start)
        print(f"{name}: {min(times):.2f} s, {decibels(nmse(estimate, x).mean()):.1f} dB")


def hopeless(count, seed):
    """The cost of signals that cannot be recovered, over that of standard ones."""
    names = "standard", "density 0.45", "0 dB", "10 dB"
    drawn = [PROBLEMS[name].draw(count, seed) for name in names]
    recover = uvamp.Reconstructor(drawn[0][0])
    for size in count, 1:
        costs = np.full((len(names), 2), np.inf)
        for _ in range(3):
            for cost, (_, _, y) in zip(costs, drawn, strict=True):
                start = time.process_time()
                results = [recover(y[i : i + size]) for i in range(0, 5 if size == 1 else 1)]
                iterations = np.mean([result.iterations.numpy() for result in results])
                cost[:] = np.minimum(cost, [time.process_time() - start, iterations])
        for name, (seconds, iterations) in zip(names[1:], costs[1:] / costs[0], strict=True):
            print(f"{name}, {size} at a time: {seconds:.1f}× the time, {iterations:.1f}× the steps")


def run_command(folder, name):
    """Seconds, and the peak memory in MB, of the command in this process."""
    for stem in ("warm-up", name):
        arguments = [folder / f"{stem}.npy", "--matrix", folder / "A.npy"]
        arguments += ["--out", folder / f"{name}-{stem}-x.npy"]
        start = time.perf_counter()
        with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
            command_line(["reconstruct", *map(str, arguments)])
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def scaling(count, seed):
    A, _, y = Problem().draw(5000, seed)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        np.save(folder / "A.npy", A)
        np.save(folder / "warm-up.npy", y[:10])
        for repeats in (1, 10):
            np.save(folder / f"{repeats}.npy", np.tile(y, (repeats, 1)))
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                seconds, peak = pool.apply(run_command, (folder, str(repeats)))
            beyond = peak - 3 * repeats * y.nbytes / 1e6
            print(f"{repeats * len(y):,} signals: {seconds:.1f} s, {beyond:.0f} MB beyond y and x")


if __name__ == "__main__":
    every = problems, networks, real, sweep, calibration, speed, hopeless, scaling
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--count", type=int, default=200, help="signals per problem")
    parser.add_argument("--seed", type=int, default=8)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for part in options.parts:
        parts[part](options.count, options.seed)
