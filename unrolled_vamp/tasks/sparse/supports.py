"""The exact posterior given a support, and given each support that differs from it in one column.

For a matrix B of unit columns, the model is y = B (c + d) + w with w ~ N(0, σ²). The sparse part c
is N(0, σ²/λ) on the support and zero elsewhere. The dense part d ~ N(0, τ σ²) is a background of
effects that are too small to tell apart (Zhou, Carbonetto and Stephens 2013). Both are integrated
out, and so is σ² unless it is known. All vectors are written in the left singular vectors U of B,
where the background's covariance is diagonal. B has n columns and rank R.

The sampler over supports and the check of VAMP's predicted error both build on this module.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from unrolled_vamp.core.chunks import chunk_size
from unrolled_vamp.operators.matrices.dense import Dense
from unrolled_vamp.tasks.sparse.design import Design

# The squared z-score of a typical effect has Zellner and Siow's heavy-tailed prior, whose scale
# this is. Without that prior, effects of no size could all be "included". Chosen by experiment.
_GAIN_SCALE = 12.0
# Below this λ, double precision cannot solve for a support of nearly dependent columns.
_LEAST_RIDGE = 1e-12
# Keeps the logarithm of an exact fit's misfit finite.
_TINY = 1e-300

Slots = int | np.ndarray | None


def squared(values: np.ndarray) -> np.ndarray:
    """|z|² of each real or complex entry."""
    return (values * values.conj()).real if values.dtype.kind == "c" else values * values


class Model(NamedTuple):
    """What all signals of one design share. τ takes one of G levels, of which the first is 0."""

    columns: np.ndarray
    """Uᴴ B, transposed: (n, R)."""
    log_copies: np.ndarray
    """The logarithm of how many parallel columns of A each column stands for, (n,)."""
    lengths: np.ndarray
    """Each column's squared length under each level's ``weights``, (G, n)."""
    backgrounds: np.ndarray
    """The levels of τ, (G,)."""
    weights: np.ndarray
    """1 / (1 + τ s²), each mode's precision relative to that of the noise alone, (G, R)."""
    typical: np.ndarray
    """The mean of ``lengths`` over all columns, (G,)."""
    unknowns: int
    """The number of columns of A that are not zero."""
    rows: int

    @classmethod
    def of(cls, design: Design, part: tuple[Tensor, Dense] | None = None) -> Self:
        """The model of a factorized design, or of a ``part``: some columns' numbers and matrix."""
        numbers, operator = part or (torch.arange(len(design.leaders)), design.operator)
        assert isinstance(operator, Dense)
        s = operator.singular_values.value.numpy(force=True)
        columns = np.multiply(operator.right.value.numpy(force=True).T, s, order="C")
        levels = np.geomspace(0.5 / len(columns), 1e8, 64)
        freedom = (1 - 1 / (1 + np.outer(levels, s**2))).sum(1)
        # The background's degrees of freedom are capped. With more, it would determine single
        # effects, which is the support's job, or absorb the noise. The shares are from experiment.
        share = 0.5 if len(columns) <= operator.rows else 0.9
        most = min(share * min(len(columns), operator.rows), 0.99 * len(s))
        levels = np.r_[0.0, levels[(freedom <= most) & (part is None)]]
        weights = 1 / (1 + np.outer(levels, s**2))
        blocks = np.array_split(columns, 1 + len(columns) // chunk_size(len(s)))
        lengths = np.hstack([weights @ squared(block).T for block in blocks])
        copies = design.group[~design.is_zero].bincount().numpy(force=True)
        return cls(
            columns=columns,
            log_copies=np.log(copies)[numbers.tolist()],
            lengths=lengths,
            backgrounds=levels,
            weights=weights,
            typical=lengths.mean(1),
            unknowns=int(copies.sum()),
            rows=operator.rows,
        )

    def only(self, kept: np.ndarray) -> Self:
        """The same model, restricted to the supports that lie within the ``kept`` columns."""
        return self._replace(
            columns=self.columns[kept],
            log_copies=self.log_copies[kept],
            lengths=self.lengths[:, kept],
        )

    def log_odds(self, size: int) -> float:
        """The log prior odds of adding a column to a support, for a prior ∝ 1 / (k + 1) on size."""
        return math.log((size + 1) ** 2 / (max(self.unknowns - size, 1) * (size + 2)))


class Signal(NamedTuple):
    """One signal's measurements."""

    modes: np.ndarray
    """Uᴴy, (R,)."""
    unreachable: float
    """The energy of y outside the range of B."""
    noise_variance: float = 0.0
    """σ² if it is known, and 0 if it is to be integrated out."""

    @classmethod
    def of(
        cls, modes: Tensor, unreachable: Tensor | float, noise_variance: Tensor | float = 0.0
    ) -> Self:
        """The signal in double precision. A known σ² stays above the ridge's rounding error."""
        values = modes.numpy(force=True).astype(complex if modes.is_complex() else float)
        least = _LEAST_RIDGE * squared(values).mean() if noise_variance else 0.0
        return cls(values, float(unreachable), max(float(noise_variance), least))

    @property
    def half(self) -> float:
        """The factor in a Gaussian's exponent: ½ for real data, and 1 for complex data."""
        return 1.0 if self.modes.dtype.kind == "c" else 0.5


class SupportChoice(NamedTuple):
    """A support with its hyperparameters: one state of the sampler."""

    support: np.ndarray
    level: int
    """The index of τ in ``Model.backgrounds``."""
    log_gain: float
    """The logarithm of a typical effect's squared z-score, which sets λ."""


class SupportFit:
    """The posterior given one :class:`SupportChoice`, by QR of the whitened matrix [B_S y].

    Attributes:
        ridge: λ.
        misfit: the least value of the whitened ‖y − B_S c‖² + λ ‖c‖².
        noise_variance: σ², as it is known or as the misfit estimates it.
        log_posterior: the choice's log posterior probability, up to a constant.
    """

    def __init__(self, model: Model, signal: Signal, choice: SupportChoice) -> None:
        self.model, self.signal, self.choice = model, signal, choice
        support, level, log_gain = choice
        self.weights, k = model.weights[level], len(support)
        self.ridge = max(model.typical[level] * math.exp(-log_gain), _LEAST_RIDGE)
        # Ridge regression is least squares with √λ I stacked under the columns.
        whitened = np.vstack([model.columns[support], signal.modes]) * np.sqrt(self.weights)
        diagonal = np.sqrt([self.ridge] * k + [signal.unreachable + _TINY])
        self._triangle = np.asarray(np.linalg.qr(np.hstack([whitened, np.diag(diagonal)]).T, "r"))
        pivots = squared(self._triangle.diagonal())
        self.misfit = float(pivots[k])
        self.noise_variance = signal.noise_variance or self.misfit / max(model.rows - 2, 1)

        log_determinant = np.log(self.weights).sum() + np.log(self.ridge / pivots[:k]).sum()
        rest = math.lgamma(max(model.unknowns - k, 0) + 1)
        prior = math.lgamma(k + 1) + rest - math.log(k + 1) + model.log_copies[support].sum()
        prior -= (log_gain + _GAIN_SCALE * math.exp(-log_gain)) / 2
        prior -= math.log(len(model.backgrounds) - 1) if level else 0.0
        self.log_posterior = prior + signal.half * (log_determinant - self.deviance(self.misfit))

    def deviance(self, misfit: np.ndarray | float) -> np.ndarray | float:
        """The misfit's term in −2 log p(y): misfit / σ², or M log misfit if σ² is unknown."""
        known = self.signal.noise_variance
        return misfit / known if known else self.model.rows * np.log(misfit)

    def solve(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean of c on the support, and the root Γ of its covariance σ² Γ Γᴴ."""
        root = np.linalg.inv(self._triangle[:-1, :-1])
        return root @ self._triangle[:-1, -1], root


class Neighbours:
    """The supports that add, drop or exchange one column, with rank-one updates between them.

    A *slot* is a position in ``support``, or None for a new position. An array of positions gives
    results with a row for each. With k columns in the support, a move costs O(k n).

    Attributes:
        slots: the slot that each column fills, or −1, (n,).
        distance: each column's squared distance from the span of the support, plus λ, (n,).
        correlation: each column's inner product with the residual, (n,).
        table: a row for each slot. It holds the coefficients of every column's regression on the
            support, then those of y's, then the inverse Gram matrix of the support: (k, n + 1 + k).
    """

    def __init__(self, fit: SupportFit) -> None:
        model, (support, level, _) = fit.model, fit.choice
        self.fit, self.support, self.misfit = fit, support.tolist(), fit.misfit
        self.count, self.slots = len(model.columns), np.full(len(model.columns), -1)
        self.slots[support] = np.arange(len(support))
        mean, root = fit.solve()
        members = model.columns[support]
        residual = fit.signal.modes - mean @ members
        products = (np.vstack([root.T @ members, residual]).conj() * fit.weights) @ model.columns.T
        self.correlation = products[-1].conj()
        self.distance = model.lengths[level] + fit.ridge - squared(products[:-1]).sum(0)
        self.table = np.column_stack([root @ products[:-1], mean, root @ root.conj().T])

    def without(self, slot: Slots) -> tuple[np.ndarray, np.ndarray, Any]:
        """``distance``, ``correlation`` and the misfit as they would be with this slot empty."""
        if slot is None:
            return self.distance, self.correlation, self.misfit
        n, table, is_own = self.count, self.table, self.slots == np.asarray(slot)[..., None]
        row, mean, spread = table[slot, :n], table[slot, n, None], table[slot, n + 1 + slot, None]
        return (
            np.where(is_own, 1 / spread.real, self.distance + squared(row) / spread.real),
            np.where(is_own, 1, row.conj()) * (mean / spread.real) + ~is_own * self.correlation,
            self.misfit + squared(mean) / spread.real,
        )

    def chances(self, slot: Slots, log_factor: float = 0.0) -> np.ndarray:
        """The probability that each column fills this slot, given the other slots, (n,).

        What the sum lacks of 1 is the probability that the slot is empty. ``log_factor`` adds to
        the log odds of a filled slot.
        """
        fit, model, is_new = self.fit, self.fit.model, slot is None
        distance, correlation, misfit = self.without(slot)
        distance = np.maximum(distance, fit.ridge)
        explained = squared(correlation) / distance
        # The misfit cannot fall below the new column's own ridge penalty, whatever rounding says.
        after = np.maximum(misfit - explained, explained * (fit.ridge / distance) + 1e-16 * misfit)
        is_own = False if is_new else self.slots == np.asarray(slot)[..., None]
        deviance = fit.deviance(np.where(is_own, self.misfit, after))
        logits = model.log_copies - fit.signal.half * (deviance + np.log(distance))
        logits = np.where(is_own | (self.slots < 0), logits, -np.inf)
        empty = -fit.signal.half * (fit.deviance(misfit) + math.log(fit.ridge))
        empty -= model.log_odds(max(len(self.support) - (not is_new), 0)) + log_factor
        top = np.maximum(logits.max(-1, keepdims=True), empty)
        odds = np.exp(np.maximum(logits - top, -600.0))  # An underflow would be slow.
        return odds / (odds.sum(-1, keepdims=True) + np.exp(empty - top))

    def drop(self, slot: int) -> None:
        """Take a column out of the support. The last column moves into its slot."""
        self.distance, self.correlation, (self.misfit,) = self.without(slot)
        self.slots[self.support[-1]], self.slots[self.support[slot]] = slot, -1
        place, table = self.count + 1 + slot, self.table
        table -= np.outer(table[:, place] / table[slot, place], table[slot])
        table[slot] = table[-1]
        table[:, place] = table[:, -1]
        self.table, self.support[slot] = table[:-1, :-1], self.support[-1]
        self.support.pop()

    def add(self, column: int) -> None:
        """Put a column into a new slot."""
        fit, columns, table = self.fit, self.fit.model.columns, self.table
        distance, correlation = max(self.distance[column], fit.ridge), self.correlation[column]
        shares = table[:, column]
        rest = columns[column] - shares @ columns[self.support]
        products = columns @ (rest.conj() * fit.weights)
        self.distance = self.distance - squared(products) / distance
        self.correlation = self.correlation - products.conj() * (correlation / distance)
        self.misfit = max(self.misfit - abs(correlation) ** 2 / distance, 1e-16 * self.misfit)
        row = np.concatenate([products, [correlation], -shares.conj(), [1]])
        self.table = np.outer(np.append(-shares, 1) / distance, row)
        self.table[:-1, :-1] += table
        self.slots[column] = len(self.support)
        self.support.append(column)

    def inclusion(self) -> np.ndarray:
        """Each column's chance of filling any one slot. Its mean over draws is P(c ≠ 0 | y)."""
        return self.chances(np.arange(len(self.support))).sum(0) + self.chances(None)

    def squared_error(self, estimate: np.ndarray) -> np.ndarray:
        """E|c − estimate|² for each entry, as each slot in turn is drawn again, (n,)."""
        mean, filled = np.zeros_like(self.correlation), np.arange(len(self.support))
        mean[self.support] = self.table[:, self.count]
        error, moved = squared(estimate - mean), self.chances(filled)
        # A column can take the new slot only if it has not taken one of the others.
        joined = self.chances(None) * (1 - moved.sum(0)).clip(0)
        for slots, chances in (filled, moved), (None, joined[None]):
            distance, correlation, _ = self.without(slots)
            distance = np.maximum(distance, self.fit.ridge)
            if_chosen = squared(correlation / distance - mean) + self.fit.noise_variance / distance
            error += (chances * if_chosen).sum(0)
        # A column that loses its slot has the coefficient 0.
        error[self.support] += (1 - moved[filled, self.support]) * squared(mean[self.support])
        return error

    def cavity(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and variance of each c + d with its own prior left out, as VAMP's r₁ and t₁."""
        fit, n = self.fit, self.count
        distance, correlation = self.distance.copy(), self.correlation.copy()
        spread = self.table[:, n + 1 :].diagonal().real
        distance[self.support], correlation[self.support] = 1 / spread, self.table[:, n] / spread
        precision = np.maximum(distance - fit.ridge, 0.01 * fit.ridge)
        background = fit.model.backgrounds[fit.choice.level]
        variance = fit.noise_variance * np.maximum(1 / precision - background, 1.0)
        return correlation / precision, variance
