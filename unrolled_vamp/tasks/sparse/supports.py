"""The exact posterior of a support, and of the supports one change away.

For unit columns B, y = B (c + d) + w with w ~ N(0, σ²). c is N(0, σ²/λ) on the support and zero off
it. d ~ N(0, τ σ²) is a background of effects too small to tell apart (Zhou, Carbonetto and Stephens
2013). c, d and σ² are integrated out. Everything is in the modes of B, where d's part is diagonal.
"""

import math
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from unrolled_vamp.tasks.sparse.design import Design

# A typical effect's squared z-score has Zellner and Siow's heavy-tailed prior, at this scale.
# Without it, effects of no size could all be "included".
_CLEAR = 12.0
_LEAST_RIDGE = 1e-12
_TINY = 1e-300


def squared(values: np.ndarray) -> np.ndarray:
    return (values * values.conj()).real if values.dtype.kind == "c" else values * values


class Model(NamedTuple):
    """What all signals of one design share. τ takes one of G levels, of which the first is 0."""

    columns: np.ndarray
    """Uᴴ B, transposed: (n, R)."""
    log_copies: np.ndarray
    """The logarithm of how many parallel columns each stands for, (n,)."""
    lengths: np.ndarray
    """Each column's squared length under each level's weights, (G, n)."""
    backgrounds: np.ndarray
    """τ, (G,)."""
    weights: np.ndarray
    """1 / (1 + τ s²), (G, R)."""
    typical: np.ndarray
    """The mean of ``lengths`` over all columns, (G,)."""
    unknowns: int
    rows: int

    @classmethod
    def of(cls, design: Design) -> Self:
        operator = design.operator
        s = operator.singular_values.value.numpy(force=True)
        columns = np.multiply(operator.right.value.numpy(force=True).T, s, order="C")
        levels = np.geomspace(0.5 / len(columns), 1e8, 64)
        freedom = (1 - 1 / (1 + np.outer(levels, s**2))).sum(1)
        # A background must not determine single effects, which is the support's job, or hide noise.
        share = 0.5 if len(columns) <= operator.rows else 0.9
        most = min(share * min(len(columns), operator.rows), 0.99 * len(s))
        levels = np.r_[0.0, levels[freedom <= most]]
        weights = 1 / (1 + np.outer(levels, s**2))
        blocks = np.array_split(columns, 1 + columns.size // 2**18)  # They stay in cache.
        lengths = np.hstack([weights @ squared(block).T for block in blocks])
        copies = design.group[~design.is_zero].bincount().numpy(force=True)
        shared = levels, weights, lengths.mean(1), int(copies.sum()), operator.rows
        return cls(columns, np.log(copies), lengths, *shared)

    def only(self, kept: np.ndarray) -> Self:
        """The same posterior, over the supports within these columns."""
        columns, log_copies = self.columns[kept], self.log_copies[kept]
        return self._replace(columns=columns, log_copies=log_copies, lengths=self.lengths[:, kept])

    def log_odds(self, size: int) -> float:
        """The prior odds of one more column. A support's size k has a chance ∝ 1 / (k + 1)."""
        return math.log((size + 1) ** 2 / (max(self.unknowns - size, 1) * (size + 2)))


class Signal(NamedTuple):
    """Uᴴy, (R,), the energy of y outside the range of B, and a floor on σ²."""

    modes: np.ndarray
    unreachable: float
    least_noise: float = 0.0

    @classmethod
    def of(cls, modes: Tensor, *numbers: Tensor) -> Self:
        values = modes.numpy(force=True)
        return cls(values.astype(np.result_type(values, np.float64)), *map(float, numbers))

    @property
    def half(self) -> float:
        return 1.0 if self.modes.dtype.kind == "c" else 0.5


class Choice(NamedTuple):
    """A support, the level of τ, and the logarithm of an effect's typical squared z-score."""

    support: np.ndarray
    level: int
    log_gain: float


class Fit:
    """The posterior given one :class:`Choice`, from the QR factors of the whitened [B_S y]."""

    def __init__(self, model: Model, signal: Signal, choice: Choice) -> None:
        self.model, self.signal, self.choice = model, signal, choice
        support, level, log_gain = choice
        self.weights, k = model.weights[level], len(support)
        self.ridge = max(model.typical[level] * math.exp(-log_gain), _LEAST_RIDGE)
        modes = len(self.weights)
        stacked = np.zeros((k + 1, modes + k + 1), signal.modes.dtype)
        stacked[:k, :modes], stacked[k, :modes] = model.columns[support], signal.modes
        stacked[:, :modes] *= np.sqrt(self.weights)
        np.fill_diagonal(stacked[:, modes:], math.sqrt(self.ridge))
        stacked[k, -1] = math.sqrt(signal.unreachable + _TINY)
        self._triangle = np.asarray(np.linalg.qr(stacked.T, "r"))
        pivots = squared(self._triangle.diagonal())
        self.misfit = float(pivots[k])
        self.noise_variance = max(self.misfit / max(model.rows - 2, 1), signal.least_noise)

        volume = np.log(self.weights).sum() + np.log(self.ridge / pivots[:k]).sum()
        rest = math.lgamma(max(model.unknowns - k, 0) + 1)
        prior = math.lgamma(k + 1) + rest - math.log(k + 1) + model.log_copies[support].sum()
        prior -= (log_gain + _CLEAR * math.exp(-log_gain)) / 2
        prior -= math.log(len(model.backgrounds) - 1) if level else 0.0
        self.log_posterior = prior + signal.half * (volume - model.rows * math.log(self.misfit))

    def solve(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean of c on the support, and the root Γ of its covariance σ² Γ Γᴴ."""
        root = np.linalg.inv(self._triangle[:-1, :-1])
        return root @ self._triangle[:-1, -1], root


class Neighbours:
    """What adding or dropping any one column would do to a fit. It follows such moves in O(k n).

    ``table`` has a row for each member: every column's regression on the support, then y's, then
    the inverse of the support's Gram matrix. ``left`` is each column's squared distance from the
    support, and ``match`` its product with the residual.
    """

    def __init__(self, fit: Fit) -> None:
        model, (support, level, _) = fit.model, fit.choice
        self.fit, self.support, self.misfit = fit, support.tolist(), fit.misfit
        self.count = len(model.columns)
        mean, root = fit.solve()
        members = model.columns[support]
        residual = fit.signal.modes - mean @ members
        products = (np.vstack([root.T @ members, residual]).conj() * fit.weights) @ model.columns.T
        self.match = products[-1].conj()
        self.left = model.lengths[level] + fit.ridge - squared(products[:-1]).sum(0)
        self.table = np.column_stack([root @ products[:-1], mean, root @ root.conj().T])

    def without(self, slot: int | None) -> tuple[np.ndarray, np.ndarray, float]:
        """``left``, ``match`` and the misfit, were the member in this slot dropped."""
        if slot is None:
            return self.left, self.match, self.misfit
        n, row, own = self.count, self.table[slot], self.support[slot]
        mean, spread = row[n], row[n + 1 + slot].real
        left = self.left + squared(row[:n]) / spread
        match = self.match + row[:n].conj() * (mean / spread)
        left[own], match[own] = 1 / spread, mean / spread
        return left, match, self.misfit + abs(mean) ** 2 / spread

    def odds(self, slot: int | None, log_factor: float = 0.0) -> tuple[np.ndarray, float]:
        """Weights for each column's filling the slot, or a new one, and for its staying empty."""
        fit, model = self.fit, self.fit.model
        left, match, misfit = self.without(slot)
        left = np.maximum(left, fit.ridge)
        # No column can explain more than its own ridge leaves, whatever rounding says.
        explained = squared(match) / left
        after = np.maximum(misfit - explained, explained * (fit.ridge / left) + 1e-16 * misfit)
        if slot is not None:
            after[self.support[slot]] = self.misfit
        logits = np.log(after) * model.rows + np.log(left)
        logits *= -fit.signal.half
        logits += model.log_copies
        others = [column for i, column in enumerate(self.support) if i != slot]
        logits[others] = -np.inf
        empty = -fit.signal.half * (math.log(misfit) * model.rows + math.log(fit.ridge))
        empty -= model.log_odds(len(others)) + log_factor
        top = max(logits.max(), empty)
        return np.exp(np.maximum(logits - top, -600.0)), math.exp(empty - top)

    def drop(self, slot: int) -> None:
        self.left, self.match, self.misfit = self.without(slot)
        place, table = self.count + 1 + slot, self.table
        table -= np.outer(table[:, place] / table[slot, place], table[slot])
        table[slot] = table[-1]
        table[:, place] = table[:, -1]
        self.table, self.support[slot] = table[:-1, :-1], self.support[-1]
        self.support.pop()

    def add(self, column: int) -> None:
        fit, columns, n, table = self.fit, self.fit.model.columns, self.count, self.table
        left, match = max(self.left[column], fit.ridge), self.match[column]
        shares = table[:, column]
        rest = columns[column] - shares @ columns[self.support]
        row = np.concatenate([columns @ (rest.conj() * fit.weights), [match], -shares.conj(), [1]])
        self.left = self.left - squared(row[:n]) / left
        self.match = self.match - row[:n].conj() * (match / left)
        self.misfit = max(self.misfit - abs(match) ** 2 / left, 1e-16 * self.misfit)
        self.table = np.outer(np.append(-shares, 1) / left, row)
        self.table[:-1, :-1] += table
        self.support.append(column)

    def inclusion(self) -> np.ndarray:
        """Each column's chance of filling any one slot. Its mean over draws is P(c ≠ 0 | y)."""
        total = np.zeros(self.count)
        for slot in (*range(len(self.support)), None):
            odds, empty = self.odds(slot)
            total += odds / (odds.sum() + empty)
        return total

    def cavity(self) -> tuple[np.ndarray, np.ndarray]:
        """Each c + d's mean and variance with its own prior left out, as VAMP's r₁ and t₁ are."""
        fit, n, left, match = self.fit, self.count, self.left.copy(), self.match.copy()
        spread = self.table[:, n + 1 :].diagonal().real
        left[self.support], match[self.support] = 1 / spread, self.table[:, n] / spread
        precision = np.maximum(left - fit.ridge, 0.01 * fit.ridge)
        background = fit.model.backgrounds[fit.choice.level]
        return match / precision, fit.noise_variance * np.maximum(1 / precision - background, 1.0)
