"""Logistic regression for scikit-learn, with nothing to tune."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.special
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from torch import Tensor

from unrolled_vamp.core.checks import check_size
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.onsager import Onsager
from unrolled_vamp.layers.solver import iterate, take
from unrolled_vamp.layers.tuning import BOUNDS, Tuning
from unrolled_vamp.layers.vamp import VAMPLayer
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.operators.multiple import MultipleVectors
from unrolled_vamp.priors.fitted import FittedSparse
from unrolled_vamp.tasks.regression.classes import Candidates, Labels, probabilities, softening
from unrolled_vamp.tasks.regression.cleaning import bulk, observations
from unrolled_vamp.tasks.regression.table import (
    TableEstimator,
    as_design,
    centred,
    dense,
    row_scales,
)
from unrolled_vamp.tasks.sparse.design import Design

# The most iterations, and the greatest weight of a new message. Both were chosen by experiment.
_ITERATIONS, _DAMPING = 59, 0.45
# The power of a prior's leave-one-out likelihood that gives its weight. The rows' predictions share
# their training rows, so they are not independent evidence. It was chosen by experiment.
_TEMPERING = 0.3


class VAMPClassifier(ClassifierMixin, TableEstimator):
    """P(class c | x) ∝ exp(x · β_c + b_c), for two classes or more.

    VAMP fits β under priors from sparse to dense and from weak to strong, all in one batch. Its
    extrinsic message to a row predicts that row as if it were left out, and those predictions
    calibrate and weigh the priors. Features need no scaling, and there is no penalty to choose.

    Attributes:
        classes_: the labels, sorted.
        coef_, intercept_: β, (classes, features), and b. Two classes have one row, for the second.
        limits_: the interval to which each feature is clipped, (2, features). It is infinite unless
            the feature has stray cells, and clipping them predicts rows left out better.

    >>> X = np.random.default_rng(0).normal(size=(60, 100))
    >>> model = VAMPClassifier().fit(X, np.where(X[:, 7] > 0, "yes", "no"))
    >>> int(model.coef_.argmax()), model.predict(np.eye(100)[[7]]).tolist()
    (7, ['yes'])
    """

    @torch.no_grad()
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to X, (samples, features), and the labels y, (samples,).

        The fit weighs each row's log-loss by its ``sample_weight``. An integer weight gives the
        same fit as so many copies of the row.
        """
        X, y = self._training_data(X, y, ensure_min_samples=2)
        check_classification_targets(y)
        numbered = np.unique(y, return_inverse=True)[1][:, None].astype(np.float64)
        rows = observations(dense(X), numbered, sample_weight, are_labels=True)
        classes, codes = np.unique(y[rows.origins], return_inverse=True)
        if len(classes) < 2:
            raise InputError(f"y holds one class, {classes[0]}, and a classifier needs two.")
        check_size((len(classes), len(codes)))
        scored = np.arange(int(len(classes) == 2), len(classes))
        one_hot = torch.from_numpy(codes == scored[:, None]).double()

        median, reach = bulk(rows.X)
        options = [np.inf, reach] if np.isfinite(reach).any() else [reach]
        limits = [np.array([median - each, median + each]) for each in options]
        fits = [_fit(rows.X.clip(*each), one_hot, rows.weights) for each in limits]
        best = int(np.argmin([loss for loss, _, _ in fits]))
        _, self.coef_, self.intercept_ = fits[best]
        self.classes_, self.limits_, self._smoothing = classes, limits[best], 1 / (len(codes) + 2)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """The scores, (samples, classes). For two classes, the second's log-odds, (samples,)."""
        X = self._new_rows(X)
        is_clipped = np.isfinite(self.limits_[0])
        scores = X @ (self.coef_ * ~is_clipped).T + self.intercept_
        if is_clipped.any():
            clipped = dense(X[:, is_clipped]).clip(*self.limits_[:, is_clipped])
            scores += clipped @ self.coef_[:, is_clipped].T
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of ``classes_``, (samples, classes).

        n rows cannot show an error to be rarer than 1 in n, so that share is spread evenly.
        """
        scores = self.decision_function(X)
        scores = np.c_[np.zeros_like(scores), scores] if scores.ndim == 1 else scores
        even = self._smoothing / len(self.classes_)
        return (1 - self._smoothing) * scipy.special.softmax(scores, 1) + even

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of :meth:`predict_proba`."""
        return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]


def _fit(X: np.ndarray, y: Tensor, weights: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """The leave-one-out loss, β and b, each averaged over the priors. y is one-hot, (L, rows)."""
    scales = row_scales(X)
    features, centre = centred(X, weights / scales**2)
    design = as_design(features / scales[:, None])
    labels = Labels(torch.from_numpy(scales), torch.from_numpy(weights))
    state = _run_priors(design, labels, y)
    assert state.output and state.tuned
    left_out = labels.left_out(state)
    # Each prior's scores are calibrated by a factor. Its logarithm is N(0, 1) a priori, which keeps
    # its posterior mean finite where the classes can be separated.
    logs = torch.linspace(-2.5, 2.5, 101, dtype=y.dtype)
    grid = torch.stack([labels.loss(factor * left_out, y) for factor in logs.exp()], 1)
    factors = ((-grid - logs.square() / 2).softmax(1) @ logs).exp()[:, None, None]
    losses = labels.loss(factors * left_out, y)
    shares = (-_TEMPERING * losses).softmax(0)
    gains = shares[:, None, None] * factors * softening(state.output.variance, len(y))
    mean, intercepts = ((gains * each).sum(0) for each in (state.estimate, *state.tuned.likelihood))
    coefficients = design.expand(mean, mean)[0].numpy()
    return float(shares @ losses), coefficients, intercepts[:, 0].numpy() - coefficients @ centre


def _priors(rows: int, columns: int) -> list[tuple[float, float]]:
    """Each prior's density, and the standard deviation of the scores that it expects.

    The grid was chosen by experiment.
    """
    priors = [(1.0, deviation) for deviation in (0.2, 0.5, 1.5, 4, 12, 60)]
    for count in 2, 8, 32:
        if 2 * count <= columns:
            priors += [(count / columns, deviation) for deviation in (1.5, 4)]
            # With few rows, a few features separate any labels, and a strong prior finds them.
            if 8 * count * math.log(columns / count) < rows:
                priors.append((count / columns, 12))
    return priors


def _run_priors(design: Design, labels: Labels, y: Tensor) -> State:
    """Run VAMP with one signal for each prior. Returns the state of those that ran to the end."""
    (scores, rows), columns = y.shape, design.operator.columns
    priors = _priors(rows, columns)
    check_size((len(priors), scores, max(rows, columns)))
    density, deviation = y.new_tensor(priors).T[..., None, None]
    power = deviation.square() * rows / columns
    operator, batch = MultipleVectors(design.operator, scores), y.expand(len(priors), -1, -1)
    side = FittedSparse(density, power / density, joint=True)
    problem = Problem(operator, batch, None, y.new_zeros(len(priors), 1), power, side)
    # The row of a rare feature has far more leverage than the one variance allows for, and makes
    # the run oscillate. So the damping adapts.
    rule = Onsager(Tunable(_DAMPING), BOUNDS, adaptive=True)
    layer = VAMPLayer(Candidates(), rule=rule, likelihood=labels, tuning=Tuning())
    start = State.before(Message(problem.zeros(), power, operator.groups), problem)
    solution = iterate([layer] * _ITERATIONS, problem, lambda _: start, _PriorStop(labels))
    assert solution.iterations is not None
    return take(solution.state, solution.iterations == solution.iterations.max())


class _PriorStop(NamedTuple):
    """Stops all priors once their predictions have settled.

    Every tenth iteration, it also stops those that predict too poorly to get any weight.
    """

    labels: Labels

    def update(
        self, before: State, after: State, problem: Problem, iteration: int
    ) -> tuple["_PriorStop", Tensor]:
        left_out = self.labels.left_out(after)
        last = self.labels.left_out(before) if iteration > 1 else torch.zeros_like(left_out)
        has_settled = (probabilities(left_out) - probabilities(last)).square().mean() < 1e-7
        is_behind = (-_TEMPERING * self.labels.loss(left_out, problem.y[0])).softmax(0) <= 1e-5
        return self, has_settled | (is_behind & (iteration % 10 == 9))
