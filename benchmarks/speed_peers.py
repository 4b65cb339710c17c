"""Accuracy against time, beside other solvers. Each is tuned on signals that are not timed."""

import functools
import warnings

import numpy as np
import spgl1
import torch
from matplotlib.figure import Figure
from sklearn.linear_model import Lasso, OrthogonalMatchingPursuit
from speed_floor import NOISE, PRIOR, draw
from timing import median_seconds

import unrolled_vamp as uvamp
from unrolled_vamp.evaluation.measured import nmse_db
from unrolled_vamp.training.lista import train_lista

TARGET_DB = -44.0
TUNING_SIGNALS, TIMED_SIGNALS = 20, 1000


def omp(matrix, residual):
    def solve(y):
        tolerance = residual * len(matrix) * NOISE
        model = OrthogonalMatchingPursuit(tol=tolerance, fit_intercept=False, precompute=True)
        return model.fit(matrix.numpy(), y.numpy().T).coef_

    return solve


def lasso(matrix, penalty, tolerance):
    def solve(y):
        model = Lasso(penalty / len(matrix), fit_intercept=False, tol=tolerance, max_iter=5000)
        return model.set_params(precompute=True).fit(matrix.numpy(), y.numpy().T).coef_

    return solve


def basis_pursuit(matrix, residual):
    def solve(y):
        radius = (residual * len(matrix) * NOISE) ** 0.5
        options = {"opt_tol": 1e-5, "iter_lim": 3000}
        return np.array(
            [spgl1.spg_bpdn(matrix.numpy(), v, radius, **options)[0] for v in y.numpy()]
        )

    return solve


def single(net):
    return lambda y: net(y.float())


def tuned(solvers, x, y):
    """The first solver, in order of cost, that is within 0.1 dB of the most accurate."""
    errors = [nmse_db(torch.as_tensor(solve(y)), x) for solve in solvers]
    return next(s for s, error in zip(solvers, errors, strict=True) if error < min(errors) + 0.1)


def contenders(matrix, lista_steps):
    """(method, its setting, how many signals to time, solver)."""
    x, y = draw(matrix, TUNING_SIGNALS, seed=2)
    for depth in (4, 6, 8, 15, 25):
        net = uvamp.VAMP(matrix, PRIOR, NOISE, depth)
        yield "VAMP", f"{depth} layers", TIMED_SIGNALS, single(net)
        if depth == 8:
            frozen = uvamp.freeze(net, torch.zeros(TIMED_SIGNALS, len(matrix)))
            yield "VAMP, frozen", f"{depth} layers", TIMED_SIGNALS, single(frozen)
    penalties = (0.1, 0.03, 0.01, 0.005, 0.002, 0.001, 0.0003)
    for depth in (100, 1000):
        solvers = [single(uvamp.FISTA(matrix, penalty, depth)) for penalty in penalties]
        yield "FISTA", f"{depth} steps", TIMED_SIGNALS, tuned(solvers, x, y)
    with torch.enable_grad():
        lista = train_lista(matrix, PRIOR, NOISE, 16, lista_steps, progress=False)
    yield "LISTA", f"16 layers, {lista_steps} training steps", TIMED_SIGNALS, single(lista)
    solvers = [omp(matrix, residual) for residual in (1000, 100, 3, 1.3, 1.1, 1.0, 0.9, 0.8)]
    yield "OMP", "scikit-learn", TIMED_SIGNALS, tuned(solvers, x, y)
    solvers = [lasso(matrix, p, tolerance) for tolerance in (1e-4, 1e-6) for p in penalties[2:6]]
    yield "Lasso", "scikit-learn", 50, tuned(solvers, x, y)
    yield "spgl1", "BPDN", 20, tuned([basis_pursuit(matrix, r) for r in (2, 1, 0.5)], x, y)


def measure(matrix, lista_steps):
    x, y = draw(matrix, TIMED_SIGNALS, seed=1)
    entries = list(contenders(matrix, lista_steps))
    runs = [functools.partial(solve, y[:count]) for *_, count, solve in entries]
    times = median_seconds(*runs, repeats=3)
    for (method, setting, count, _), run, seconds in zip(entries, runs, times, strict=True):
        yield method, setting, 1e6 * seconds / count, nmse_db(torch.as_tensor(run()), x[:count])


@torch.no_grad()
def report(plot, lista_steps):
    warnings.simplefilter("ignore")  # The peers warn of every early stop.
    matrices = {
        "i.i.d.": uvamp.IIDGaussian(250, 500),
        "κ = 100": uvamp.Haar(250, 500, 100),
    }
    results = {name: list(measure(m.sample(), lista_steps)) for name, m in matrices.items()}
    print("| method |", " | ".join(results), "|\n| --- | --- | --- |")
    for rows in zip(*results.values(), strict=True):
        cells = " | ".join(f"{error:.1f} dB, {micros:,.0f} µs" for *_, micros, error in rows)
        print(f"| {rows[0][0]}, {rows[0][1]} | {cells} |")
    reached = [row for row in results["i.i.d."] if row[3] <= TARGET_DB]
    theirs = next(micros for method, _, micros, _ in results["i.i.d."] if method == "OMP")
    for ours in ("VAMP", "VAMP, frozen"):
        share = theirs / min(micros for method, _, micros, _ in reached if method == ours)
        print(f"\n{ours} reaches {TARGET_DB:.0f} dB in 1/{share:.0f} of OMP's time.")
    draw_results(results).savefig(plot, dpi=110)


def draw_results(results):
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = figure.subplots(1, len(results), sharex=True, sharey=True)
    for axes, (name, rows) in zip(panels, results.items(), strict=True):
        for method in dict.fromkeys(row[0] for row in rows):
            points = [row[2:] for row in rows if row[0] == method]
            axes.semilogx(*zip(*points, strict=True), "o-", label=method)
        axes.set(title=name, xlabel="time per signal (µs)")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("NMSE (dB)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
    return figure
