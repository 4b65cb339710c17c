"""Logistic regression for scikit-learn, with nothing to tune."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.special
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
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
from unrolled_vamp.tasks.regression.classes import Candidates, Labels, chances, softening
from unrolled_vamp.tasks.regression.table import as_design, centred, dense
from unrolled_vamp.tasks.sparse.design import Design

_ITERATIONS, _DAMPING = 59, 0.6
_TRUST = 0.3  # Rows left out share their other rows, so their losses count for less than in full.


class VAMPClassifier(ClassifierMixin, BaseEstimator):
    """P(class c | x) ∝ exp(x · β_c + b_c), for two classes or more.

    VAMP fits β under priors from sparse to dense and from weak to strong, all in one batch. Its
    message to a row predicts that row as if it were left out, and those predictions calibrate
    and weigh the priors. Features need no scaling, and there is no penalty to choose.

    Attributes:
        classes_: the labels, sorted.
        coef_, intercept_: β, (classes, features), and b. Two classes have one row, for the second.

    >>> X = np.random.default_rng(0).normal(size=(60, 100))
    >>> model = VAMPClassifier().fit(X, np.where(X[:, 7] > 0, "yes", "no"))
    >>> int(model.coef_.argmax()), model.predict(np.eye(100)[[7]]).tolist()
    (7, ['yes'])
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @torch.no_grad()
    def fit(self, X: Any, y: Any) -> Self:
        """Fit to X, (samples, features), and the labels y, (samples,)."""
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=np.float64)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise InputError(f"y holds one class, {classes[0]}, and a classifier needs two.")
        features, centre = centred(dense(X), np.ones(X.shape[0]))
        design = as_design(features)
        check_size((len(classes), len(labels)))
        scored = np.arange(int(len(classes) == 2), len(classes))
        indicators = torch.from_numpy(labels == scored[:, None]).double()
        coefficients, intercepts, left_out = _candidates(design, indicators)
        factors = _sharpness(left_out, indicators)
        weights = factors * _weights(factors[:, None, None] * left_out, indicators)
        mean = torch.tensordot(weights, coefficients, 1)
        self.classes_, self.coef_ = classes, design.expand(mean, mean)[0].numpy()
        self.intercept_ = (weights @ intercepts.squeeze(2)).numpy() - self.coef_ @ centre
        self._doubt = 1 / (len(labels) + 2)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """The scores, (samples, classes). For two classes, the second's log-odds, (samples,)."""
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse="csr", dtype=np.float64, reset=False)
        scores = X @ self.coef_.T + self.intercept_
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of ``classes_``, (samples, classes).

        n rows cannot show an error to be rarer than 1 in n, so that share is spread evenly.
        """
        scores = self.decision_function(X)
        scores = np.c_[np.zeros_like(scores), scores] if scores.ndim == 1 else scores
        return (1 - self._doubt) * scipy.special.softmax(scores, 1) + self._doubt / scores.shape[1]

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of :meth:`predict_proba`."""
        return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]


def _priors(rows: int, columns: int) -> list[tuple[float, float]]:
    """Each prior's density, and the deviation of the scores that it expects."""
    priors = [(1.0, deviation) for deviation in (0.2, 0.5, 1.5, 4, 12, 60)]
    for count in 2, 8, 32:
        if 2 * count <= columns:
            priors += [(count / columns, deviation) for deviation in (1.5, 4)]
            # With few rows, some few features separate any labels, and a strong prior finds them.
            if 8 * count * math.log(columns / count) < rows:
                priors.append((count / columns, 12))
    return priors


def _candidates(design: Design, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """β for the unit columns, b, and each row's scores were it left out, under the good priors."""
    (scores, rows), columns = y.shape, design.operator.columns
    priors = _priors(rows, columns)
    check_size((len(priors), scores, max(rows, columns)))
    density, deviation = y.new_tensor(priors).T[..., None, None]
    power = deviation.square() * rows / columns
    operator, labels = MultipleVectors(design.operator, scores), y.expand(len(priors), -1, -1)
    side = FittedSparse(density, power / density, joint=True)
    problem = Problem(operator, labels, None, y.new_zeros(len(priors), 1), power, side)
    # The row of a rare feature has far more leverage than the one variance allows for, and makes
    # the run oscillate. So the damping adapts.
    rule = Onsager(Tunable(_DAMPING), BOUNDS, adaptive=True)
    layer = VAMPLayer(Candidates(), rule=rule, likelihood=Labels(), tuning=Tuning())
    start = State.before(Message(problem.zeros(), power, operator.groups), problem)
    solution = iterate([layer] * _ITERATIONS, problem, lambda _: start, _Race())
    assert solution.iterations is not None
    state = take(solution.state, solution.iterations == solution.iterations.max())
    factor, intercepts, left_out = _predictions(state)
    return factor * state.estimate, factor * intercepts, left_out


def _predictions(state: State) -> tuple[Tensor, Tensor, Tensor]:
    """The factor that softens the scores, the intercepts, and each row's scores if left out."""
    assert state.output and state.tuned
    (scores, variance, _), (intercepts,) = state.output, state.tuned.likelihood
    factor = softening(variance, scores.shape[-2])
    return factor, intercepts, factor * (scores + intercepts)


class _Race(NamedTuple):
    """Stops the priors that predict far worse than the best, and all once none changes."""

    def update(
        self, before: State, after: State, problem: Problem, iteration: int
    ) -> tuple["_Race", Tensor]:
        left_out = _predictions(after)[2]
        last = torch.zeros_like(left_out) if before.tuned is None else _predictions(before)[2]
        has_settled = (chances(left_out) - chances(last)).square().mean() < 1e-7
        is_behind = _weights(left_out, problem.y[0]) <= 1e-5
        return self, has_settled | (is_behind & (iteration % 10 == 9))


def _loss(scores: Tensor, y: Tensor) -> Tensor:
    """The summed log-loss of scores shaped (*batch, L, rows)."""
    if len(y) == 1:
        return torch.nn.functional.softplus((1 - 2 * y) * scores).sum((-2, -1))
    return -(y * scores.log_softmax(-2)).sum((-2, -1))


def _weights(left_out: Tensor, y: Tensor) -> Tensor:
    return (-_TRUST * _loss(left_out, y)).softmax(0)


def _sharpness(left_out: Tensor, y: Tensor) -> Tensor:
    """The factor that calibrates each prior's scores. It is finite for separable classes."""
    logs = torch.linspace(-2.5, 2.5, 101, dtype=y.dtype)
    losses = torch.stack([_loss(factor * left_out, y) for factor in logs.exp()])
    return ((-losses.T - logs.square() / 2).softmax(1) @ logs).exp()  # The log is N(0, 1) a priori.
