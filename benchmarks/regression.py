"""How well the estimators predict real tables, and whether what they say of themselves is true.

python benchmarks/regression.py [prediction refits selection independent classes spoiled checks
                                 scaling]

The tables are in UNROLLED_VAMP_DATA/regression. Most of the time is the peers': `--peers ridge`
runs one of them, and `--peers` none. The peer `susie` needs R and its package susieR.
"""

import argparse
import multiprocessing
import os
import resource
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from sklearn import datasets, linear_model, metrics
from sklearn.base import clone
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import unrolled_vamp as uvamp

FOLDER = Path(os.environ.get("UNROLLED_VAMP_DATA", "none")) / "regression"
TABLES = "eyedata", "gasoline", "riboflavin", "wheat", "n3finemapping", "mice"
TRAITS = ("n3finemapping", 3, 0.3), ("n3finemapping", 3, 0.8), ("wheat", 10, 0.5)
CLASSES = "golub", "colon", "prostate", "breast_cancer", "wine", "iris", "digits"
_PATH = {"cv": 5, "alphas": 30, "eps": 1e-2, "max_iter": 2000, "tol": 1e-3}
PEERS = {
    "ridge": linear_model.RidgeCV(alphas=np.logspace(-3, 6, 46)),
    "Lasso": linear_model.LassoCV(**_PATH),
    "elastic net": linear_model.ElasticNetCV(**_PATH),
}


def load(name):
    if hasattr(datasets, f"load_{name}"):
        return getattr(datasets, f"load_{name}")(return_X_y=True)
    table = np.load(FOLDER / f"{name}.npz")
    return (np.log if name == "colon" else np.float64)(table["X"]), table["y"]


def out_of_fold(model, X, y, folds, answer):
    """``answer(model, X)`` for each row from the fit that did not see it, and the fits' seconds."""
    answers, seconds = [], 0.0
    splits = list(folds.split(X, y))
    for train, test in splits:
        scaler = StandardScaler().fit(X[train])
        features, start = scaler.transform(X[train]), time.process_time()
        fitted = clone(model).fit(features, y[train])
        seconds += time.process_time() - start
        answers.append(answer(fitted, scaler.transform(X[test])))
    return np.concatenate(answers)[np.concatenate([test for _, test in splits]).argsort()], seconds


def prediction(options):
    def answer(model, X):
        claims = model.noise_variance_, model.reliable_
        return np.c_[*model.predict(X, return_std=True), np.tile(claims, (len(X), 1))]

    folds, inside = KFold(5, shuffle=True, random_state=options.seed), []
    for name in options.tables or TABLES:
        X, y = load(name)
        answers, seconds = out_of_fold(uvamp.VAMPRegressor(), X, y, folds, answer)
        mean, deviation, noise, reliable = answers.T
        loo = uvamp.VAMPRegressor().fit(X, y).loo_error_
        error = np.mean((y - mean) ** 2)
        inside.append(abs(y - mean) <= 1.96 * deviation)
        line = (
            f"{name}: R² {metrics.r2_score(y, mean):.3f}, {seconds:.1f} s, {inside[-1].mean():.1%} "
            f"covered, reliable {reliable.mean():.0%}. Over the held-out error: leave-one-out "
            f"{loo / error:.2f}, noise {noise.min() / error:.2f} or more"
        )
        for peer in PEERS:
            if peer in options.peers and (peer == "ridge" or name != "mice"):
                mean, seconds = out_of_fold(PEERS[peer], X, y, folds, lambda m, X: m.predict(X))
                line += f"; {peer} {metrics.r2_score(y, mean):.3f}, {seconds:.1f} s"
        print(line, flush=True)
    print(f"95% intervals, pooled: {np.concatenate(inside).mean():.1%}")


def refits(options):
    """The leave-one-out error that a fit reports, over the one from a fit without each row."""
    for name in options.tables or TABLES[:3]:
        X, y = load(name)
        mean, _ = out_of_fold(uvamp.VAMPRegressor(), X, y, KFold(len(y)), lambda m, X: m.predict(X))
        ratio = uvamp.VAMPRegressor().fit(X, y).loo_error_ / np.mean((y - mean) ** 2)
        print(f"{name}: leave-one-out, reported over refitted: {ratio:.2f}", flush=True)


def traits(X, effects, explained, count, rng):
    """Gaussian effects of standardized columns, and the traits that they explain a share of."""
    beta = np.zeros((count, X.shape[1]))
    for row in beta:
        row[rng.choice(len(row), effects, replace=False)] = rng.standard_normal(effects)
    beta *= np.sqrt(explained / (X @ beta.T).var(0))[:, None]
    return beta, X @ beta.T + np.sqrt(1 - explained) * rng.standard_normal((len(X), count))


def susie(X, y):
    """The inclusions of the R package susieR (Wang et al. 2020) for each column of y.

    It runs with its defaults, which allow ten effects. Debian has it as `r-cran-susier`.
    """
    script = """
        X <- as.matrix(read.table("X")); y <- as.matrix(read.table("y"))
        fit <- function(trait) suppressMessages(susieR::susie(X, trait))
        write(apply(y, 2, function(trait) fit(trait)$pip), "pip", ncol(X))
    """
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(f"{folder}/X", X)
        np.savetxt(f"{folder}/y", y)
        subprocess.run(["Rscript", "-"], input=script, text=True, cwd=folder, check=True)
        return np.loadtxt(f"{folder}/pip", ndmin=2)


def confident(inclusion, beta):
    sure = np.asarray(inclusion) > 0.95
    return f"{(sure & (beta != 0)).sum()} of {sure.sum()} true"


def covered(lower, upper, beta):
    inside = (np.asarray(lower) <= beta) & (beta <= np.asarray(upper))
    return f"intervals cover {inside[beta != 0].mean():.1%} of effects, {inside.mean():.1%} of all"


def compare(X, beta, y):
    """Print what both entry points claim for these traits. Returns the regressor."""
    model = uvamp.VAMPRegressor().fit(X, y)
    sets = [
        (b[s].any(), len(s))
        for b, each in zip(beta, model.credible_sets_, strict=True)
        for s in each
    ]
    holds, sizes = np.reshape(sets, (-1, 2)).T
    intervals = covered(*np.moveaxis(model.coef_interval(), -1, 0), beta)
    print(f"  regressor: {confident(model.inclusion_, beta)}; {intervals}")
    print(f"    {holds.sum()} of {len(holds)} sets hold an effect; median size {np.median(sizes)}")
    result = uvamp.reconstruct(X, y.T)
    intervals = covered(*result.interval(), beta)
    print(f"  reconstruct: {confident(result.inclusion, beta)}; {intervals}", flush=True)
    return model


def selection(options):
    rng = np.random.default_rng(options.seed)
    for name, effects, explained in TRAITS:
        X = StandardScaler().fit_transform(load(name)[0])
        beta, y = traits(X, effects, explained, options.count, rng)
        print(f"{name}, {effects} effects that explain {explained:.0%}")
        compare(X, beta, y)
        if "susie" in options.peers:
            print(f"  susieR: {confident(susie(X, y), beta)}", flush=True)


def independent(options):
    rng, count = np.random.default_rng(options.seed), options.count
    X = rng.standard_normal((200, 400))
    beta, y = traits(X, 10, 0.8, count, rng)
    print("independent columns, 200×400, 10 effects that explain 80%")
    model = compare(X, beta, y)
    ratio = np.median(model.standard_error_ / uvamp.reconstruct(X, y.T).standard_error.numpy())
    print(f"  the regressor's intervals over VAMP's own: {ratio:.3f}")

    X = rng.standard_normal((100, 50))
    X[:, 1] = 0.995 * X[:, 0] + np.sqrt(1 - 0.995**2) * X[:, 1]
    print("two columns correlated 0.995, of which the first has the effect")
    compare(X, np.tile(np.eye(50)[0], (count, 1)), X[:, :1] + rng.standard_normal((100, count)))
    for shape in (60, 10), (100, 200), (60, 1000):
        X, y = rng.standard_normal(shape), rng.standard_normal((shape[0], count))
        model = uvamp.VAMPRegressor().fit(X, y)
        sure = [
            (np.asarray(p) > 0.95).any(1).sum()
            for p in (model.inclusion_, uvamp.reconstruct(X, y.T).inclusion)
        ]
        print(
            f"noise, {shape}: of {count} targets, {sure[0]} get an inclusion above 0.95 "
            f"({sure[1]} in reconstruct), and {model.reliable_.sum()} are called reliable"
        )


def classes(options):
    folds = StratifiedKFold(5, shuffle=True, random_state=options.seed)
    for name in options.tables or CLASSES:
        X, y = load(name)
        models = {"VAMP": uvamp.VAMPClassifier()}
        binary = len(set(y)) == 2
        for ratio in ((1, 0) if binary else (0,)) if "logistic" in options.peers else ():
            models[f"ℓ{2 - ratio}"] = linear_model.LogisticRegressionCV(
                Cs=np.logspace(-3, 3, 7),
                cv=3,
                l1_ratios=[ratio],
                scoring="neg_log_loss",
                solver="liblinear" if binary else "lbfgs",
            )
        figures = []
        for label, model in models.items():
            chances, seconds = out_of_fold(model, X, y, folds, lambda m, X: m.predict_proba(X))
            figures.append(f"{label} {metrics.log_loss(y, chances):.3f}, {seconds:.1f} s")
        print(f"{name}, log-loss: {'; '.join(figures)}", flush=True)


def spoiled_table(kind, rng):
    """400 rows to fit and 3000 to test, of five columns: X, and the true scores."""
    X, effects = rng.standard_normal((3400, 5)), np.array([2.0, -1, 0, 0, 0])
    X = np.exp(3 * X) if kind == "log-normal columns" else X
    scores = X @ effects
    if kind == "one cell of 9999":
        X[0, 0] = 9999
    elif kind == "a column of rounding errors":
        starts = 0.1 * np.arange(400)
        X[:400, 4] = (starts + 0.3) - starts
    return X, scores


def spoiled(options):
    """The median loss on new rows over ten tables of each kind, beside scikit-learn's."""
    rng = np.random.default_rng(options.seed)
    logistic = linear_model.LogisticRegressionCV(cv=3, scoring="neg_log_loss")
    ridge, logistic = (make_pipeline(StandardScaler(), m) for m in (PEERS["ridge"], logistic))
    for kind in "clean", "one cell of 9999", "log-normal columns", "a column of rounding errors":
        losses = []
        for X, scores in (spoiled_table(kind, rng) for _ in range(10)):
            y, labels = scores + rng.standard_normal(3400), scores > rng.logistic(size=3400)
            for model in uvamp.VAMPRegressor(), ridge:
                mean = model.fit(X[:400], y[:400]).predict(X[400:])
                losses.append(metrics.mean_squared_error(y[400:], mean))
            for model in uvamp.VAMPClassifier(), logistic:
                chances = model.fit(X[:400], labels[:400]).predict_proba(X[400:])
                losses.append(metrics.log_loss(labels[400:], chances))
        line = "squared error {:.3g}, ridge {:.3g}; log-loss {:.3f}, logistic {:.3f}"
        print(f"{kind}:", line.format(*np.median(np.reshape(losses, (-1, 4)), 0)), flush=True)


def checks(options):
    """scikit-learn's estimator checks with the shipped settings. The tests run shortened fits."""
    for model in uvamp.VAMPRegressor(), uvamp.VAMPClassifier():
        results = check_estimator(model, on_fail=None)
        others = [f"{r['check_name']} {r['status']}" for r in results if r["status"] != "passed"]
        print(f"{model}: {len(results) - len(others)} checks pass", *others, sep="; ", flush=True)


def cost(model, X, y):
    """A fit's seconds, and the megabytes by which it raises this process's peak."""
    clone(model).fit(X[:50, :5], y[:50])
    start, before = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model.fit(X, y)
    after = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.process_time() - start, (after - before) / 1e3


def scaling(options):
    """Ten times the columns of a wide table, and ten times the rows of a tall one."""
    rng = np.random.default_rng(options.seed)
    for model in uvamp.VAMPRegressor(), uvamp.VAMPClassifier():
        for shape in (300, 2000), (300, 20000), (3000, 100), (30000, 100):
            X = rng.standard_normal(shape)
            X[:, 1:] += X[:, :-1]
            y = traits(X, 10, 0.7, 1, rng)[1][:, 0]
            y = y if isinstance(model, uvamp.VAMPRegressor) else y > 0
            with multiprocessing.get_context("fork").Pool(1) as pool:
                seconds, megabytes = pool.apply(cost, (model, X, y))
            print(f"{model}, {shape}: {seconds:.1f} s, {megabytes:.0f} MB", flush=True)


if __name__ == "__main__":
    every = prediction, refits, selection, independent, classes, spoiled, checks, scaling
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--peers", nargs="*", default=[*PEERS, "logistic", "susie"])
    parser.add_argument("--tables", nargs="*")
    parser.add_argument("--count", type=int, default=40, help="simulated traits per setting")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for part in arguments.parts:
        parts[part](arguments)
