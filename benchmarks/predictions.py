"""The theory against simulation. Name some topics, or none for all:

python benchmarks/predictions.py reductions covariances lazy million band lasso iterations ...
"""

import resource
import sys
import time

import torch
from scipy import stats

import unrolled_vamp as uvamp
from unrolled_vamp import theory
from unrolled_vamp.core.tensors import decibels
from unrolled_vamp.evaluation.measured import nmse_db
from unrolled_vamp.theory.evolution.covariances import second_moments

PRIOR, NOISE = uvamp.BernoulliGaussian(0.1, 1.0), 2e-5


def measure(operator, shape, noise_variance=NOISE, seed=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(1000 + seed)
    x = PRIOR.sample(shape, generator, dtype)
    y = operator(x)
    return x, y + noise_variance**0.5 * torch.randn(y.shape, generator=generator, dtype=dtype)


def row(values, form="{:7.2f}"):
    return "".join(map(form.format, values.tolist()))


def reductions():
    """The largest difference between a network's iterates and its general recursion's."""
    x, noise = PRIOR.sample(500, 0, torch.float64), uvamp.Gaussian(0, NOISE).sample(250, 1).double()
    vamp = uvamp.VAMP(uvamp.Haar(250, 500, 100), PRIOR, NOISE, depth=10)
    p = theory.vamp_as_orthogonal(vamp, x, noise).run().p
    gap = x + p - vamp.trace(vamp.operator(x) + noise).messages
    print(f"VAMP as orthogonal: {gap.abs().max():.0e}")
    amp = uvamp.AMP(uvamp.IIDGaussian(250, 500), PRIOR, depth=10)
    rectangular = theory.amp_as_rectangular(amp, x, noise)
    p, q = rectangular.run()
    gap = x - p - amp.trace(amp.operator(x) + noise).messages
    print(f"AMP as rectangular: {gap.abs().max():.0e}")
    u = theory.rectangular_as_symmetric(*rectangular[:2], *rectangular.arguments).run()
    gap = torch.cat([u[0::2, :250] - q, u[1::2, 250:] - p], 1)
    print(f"rectangular as symmetric: {gap.abs().max():.0e}")


def covariances(size=2**19, runs=8):
    """The largest gap in the covariance across 8 layers, over √(Σⱼⱼ Σₖₖ)."""
    ill, iid = uvamp.Haar(size // 2, size, 100), uvamp.IIDGaussian(size // 2, size)
    for damping in (1.0, 0.6):
        for net in (
            uvamp.VAMP(None, PRIOR, NOISE, depth=8, damping=damping),
            uvamp.AMP(None, PRIOR, depth=8, damping=damping),
        ):
            prediction = uvamp.state_evolution(net, PRIOR, NOISE, ill if net.solves else iid)
            measured = 0
            for seed in range(runs):
                lazy = uvamp.LazyHaar if net.solves else uvamp.LazyGaussian
                operator = lazy(ill.values if net.solves else size // 2, size, seed)
                x, y = measure(operator, size, seed=seed)
                trace = net.trace(y, operator)
                errors = trace.messages - x, trace.estimates - x
                measured += torch.stack([*map(second_moments, errors)]) / runs
            predicted = torch.stack([prediction.input_covariance, prediction.error_covariance])
            scale = predicted.diagonal(dim1=1, dim2=2).sqrt()
            gaps = ((measured - predicted) / scale[:, None] / scale[..., None]).abs().amax((1, 2))
            name = f"{type(net).__name__}, damping {damping}"
            print(f"{name}: r − x {gaps[0]:.1%}, x̂ − x {gaps[1]:.1%}")


def dense_runs(net, ensemble, trials):
    """(trials, depth): the MSE on a new dense matrix, signal and noise each time."""
    errors = []
    for seed in range(trials):
        A = ensemble.sample(seed)
        x, y = measure(lambda x, A=A: A @ x, ensemble.columns, seed=seed)
        errors.append(torch.stack([(each - x).square().mean() for each in net.estimates(y, A)]))
    return torch.stack(errors)


def lazy(trials=1000):
    """Kolmogorov-Smirnov p-values of the MSE at each layer, lazy against dense at N = 256."""
    for net, ensemble in (
        (uvamp.VAMP(None, PRIOR, NOISE, depth=6), uvamp.Haar(128, 256, 100)),
        (uvamp.AMP(None, PRIOR, depth=6), uvamp.IIDGaussian(128, 256)),
    ):
        runs = theory.simulate(net, PRIOR, NOISE, ensemble, size=256, trials=trials)
        print(
            type(net).__name__, row(stats.ks_2samp(runs, dense_runs(net, ensemble, trials)).pvalue)
        )


def million(size=2**20):
    """One run of 10 layers at N = 2²⁰ and condition number 100."""
    began = time.perf_counter()
    operator = uvamp.LazyHaar(uvamp.Haar(size // 2, size, 100).values, size, seed=0)
    net = uvamp.VAMP(operator, PRIOR, NOISE, depth=10)
    x, y = measure(operator, size)
    mse = torch.stack([(estimate - x).square().mean() for estimate in net.estimates(y)])
    seconds = time.perf_counter() - began
    print("gap in dB:", row(decibels(mse / uvamp.state_evolution(net, PRIOR).mse)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{seconds:.1f} s; the process has peaked at {peak:.2f} GB")


def band(trials=1000):
    """The share of runs on fresh dense matrices at N = 500 that fall in the 95% band."""
    ensemble = uvamp.IIDGaussian(250, 500)
    for net in (uvamp.VAMP(None, PRIOR, NOISE, depth=10), uvamp.AMP(None, PRIOR, depth=10)):
        low, high, _ = theory.finite_size_band(net, PRIOR, NOISE, ensemble, size=500)
        errors = dense_runs(net, ensemble, trials)
        print(
            type(net).__name__,
            row(((low <= errors) & (errors <= high)).double().mean(0), "{:7.1%}"),
        )


def lasso():
    """The phase transition, the LASSO's risk, and its solvers against scikit-learn."""
    from sklearn.linear_model import Lasso

    for ratio in (0.1, 0.25, 0.5, 0.75):
        print("M/N {}: k/M {:.4f}, threshold {:.4f}".format(ratio, *theory.phase_transition(ratio)))
    print(f"minimax threshold at density 0.1: {theory.minimax_threshold(0.1):.4f}")
    print(f"LASSO risk: {theory.lasso_risk(PRIOR, 0.5, 0.01, 0.11811):.4e}")
    for solver, ensemble in (
        (uvamp.LassoAMP, uvamp.IIDGaussian(250, 500)),
        (uvamp.LassoVAMP, uvamp.IIDGaussian(250, 500)),
        (uvamp.LassoVAMP, uvamp.Haar(250, 500, 100)),
    ):
        A = ensemble.sample()
        _, y = measure(lambda x, A=A: x @ A.T, (50, 500), 0.01)
        peer = Lasso(0.11811 / 250, fit_intercept=False, tol=1e-13, max_iter=10**6)
        gap = abs(solver(A, 0.11811)(y).numpy() - peer.fit(A.numpy(), y.T.numpy()).coef_).max()
        print(f"{solver.__name__} on {type(ensemble).__name__}: {gap:.0e} from scikit-learn")


def iterations(matrices=5, count=200):
    """Iterations until the mean error is −35 dB, on each of five standard matrices."""
    penalty = theory.lasso_penalty(PRIOR, 0.5, NOISE, 1.1402)
    print(f"penalty {penalty:.5f}")
    for make in (
        lambda A: uvamp.AMP(A, uvamp.SoftThreshold(1.1402), depth=200),
        # At this N the undamped iteration oscillates on about one signal in a hundred.
        lambda A: uvamp.AMP(A, uvamp.SoftThreshold(1.1402), depth=200, damping=0.95),
        lambda A: uvamp.FISTA(A, penalty, depth=1000),
        lambda A: uvamp.ISTA(A, penalty, depth=10_000),
    ):
        counts = []
        for seed in range(matrices):
            net = make(uvamp.IIDGaussian(250, 500, seed=seed))
            x, y = measure(net.operator, (count, 500), seed=seed, dtype=torch.float32)
            reached = (k for k, each in enumerate(net.estimates(y), 1) if nmse_db(each, x) <= -35)
            counts.append(next(reached, f"over {net.depth}"))
        damped = " damped" if getattr(net, "damping", 1) < 1 else ""
        print(type(net).__name__ + damped, *counts, sep=", ")


def shrinkers():
    """Six shrinkers trained on state evolution alone, at condition number 100."""
    from unrolled_vamp.training import read_recipe

    began, ensemble = time.perf_counter(), uvamp.Haar(250, 500, 100)
    run = read_recipe("shrinkers").train(progress=False)
    print(f"{run.untrained_nmse_db[-1]:.2f} dB to {run.nmse_db[-1]:.2f} dB", end=" ")
    print(f"in {time.perf_counter() - began:.1f} s")
    bayes = uvamp.state_evolution(uvamp.VAMP(None, PRIOR, NOISE, 6), PRIOR, matrix=ensemble)
    runs = theory.simulate(run.network, PRIOR, NOISE, ensemble, size=2**16, trials=40)
    print(f"Bayes-optimal prediction: {bayes.nmse_db[-1]:.2f} dB")
    print(f"mean of 40 runs at N = 2¹⁶: {decibels(runs.mean(0) / PRIOR.power())[-1]:.2f} dB")


def agreement(size=4096, count=500):
    """The largest gap to state evolution over 10 layers, in dB, on dense matrices at N = 4096."""
    iid = uvamp.IIDGaussian(size // 2, size).sample()
    dense = uvamp.Dense(iid)
    flat, ill = (
        uvamp.Dense.from_config(
            dense.left.value, uvamp.Haar(size // 2, size, spread).values, dense.right.value
        )
        for spread in (1, 100)
    )
    trained = uvamp.load("lvamp")
    # Its gains are a function of the singular value, so its layers serve this larger matrix too.
    larger = uvamp.VAMP(dense, trained.denoiser, trained.noise_variance)
    larger.layers = trained.layers
    for name, net in {
        "AMP": uvamp.AMP(iid, PRIOR, depth=10),
        "VAMP, κ = 1": uvamp.VAMP(flat, PRIOR, NOISE),
        "VAMP, κ = 100": uvamp.VAMP(ill, PRIOR, NOISE),
        "VAMP, κ = 100, damping 0.6": uvamp.VAMP(ill, PRIOR, NOISE, damping=0.6),
        "VAMP, wrong prior and noise": uvamp.VAMP(dense, uvamp.BernoulliGaussian(0.3, 0.3), 1e-2),
        "the layers of lvamp": larger,
    }.items():
        x, y = measure(net.operator, (count, size), dtype=torch.float32)
        errors = torch.stack([(estimate - x).square().mean(1) for estimate in net.estimates(y)])
        ratios = errors / uvamp.state_evolution(net, PRIOR, NOISE).mse[:, None]
        mean, median = (decibels(r).abs().max() for r in (ratios.mean(1), ratios.median(1).values))
        print(f"{name}: mean {mean:.2f}, median {median:.2f}")


TOPICS = (million, reductions, covariances, lazy, band, lasso, iterations, shrinkers, agreement)

if __name__ == "__main__":
    topics = {topic.__name__: topic for topic in TOPICS}
    if unknown := set(sys.argv[1:]) - set(topics):
        sys.exit(f"Unknown topic {min(unknown)}. Choose from {', '.join(topics)}.")
    for name in sys.argv[1:] or topics:
        print(f"\n{name}: {topics[name].__doc__}")
        with torch.no_grad():
            topics[name]()
