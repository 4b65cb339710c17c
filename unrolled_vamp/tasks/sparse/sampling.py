"""Draws from the posterior over supports, for where columns stand in for each other.

VAMP gives every column one variance, so of two close columns it is sure of one. Here each effect in
turn is taken out and put back on any column or on none, with all sizes integrated out. That is a
collapsed Gibbs sampler on the single effects of SuSiE (Wang, Sarkar, Carbonetto and Stephens 2020).
"""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from unrolled_vamp.tasks.sparse.supports import Choice, Fit, Model, Neighbours, Signal, squared

_SWEEP = 16  # the fewest moves between two fits
_BIRTHS = 1 / 3
_MOVES_PER_COLUMN = 240
_WORKING, _WORKING_ENTRIES = (
    (512, 2048),
    3 * 2**18,
)  # A move costs a product with this many columns.
_STUCK = 10.0  # nats behind the best chain
_LOG_GAINS = 0.0, 30.0


class Posterior(NamedTuple):
    """Averages over the draws, for each unit column, and the draws themselves."""

    inclusion: np.ndarray
    centre: np.ndarray
    centre_variance: np.ndarray
    choices: list[Choice]
    supports: list[np.ndarray]
    """The support after every move, where ``choices`` has one for each sweep."""


class _Chain:
    """Moves among the columns that a scan of all has shown to stand a chance."""

    def __init__(self, fit: Fit, rng: np.random.Generator) -> None:
        self.whole, self.fit, self.rng = fit.model, fit, rng
        self.columns, self.best = np.arange(len(fit.model.columns)), fit.log_posterior
        self.outside = np.zeros((3, len(self.columns)), fit.signal.modes.dtype)

    @property
    def choice(self) -> Choice:
        return self.fit.choice._replace(support=self.columns[self.fit.choice.support])

    def scan(self) -> None:
        choice, signal = self.choice, self.fit.signal
        size = len(choice.support) + int(np.clip(_WORKING_ENTRIES // len(signal.modes), *_WORKING))
        if len(self.whole.columns) > size:
            self.outside = _moments(Neighbours(Fit(self.whole, signal, choice)))
            chances = self.outside[0].real.copy()
            chances[choice.support] = np.inf
            self.columns = np.sort(np.argsort(-chances, kind="stable")[:size])
            choice = choice._replace(support=self.columns.searchsorted(choice.support))
            self.fit = Fit(self.whole.only(self.columns), signal, choice)

    def sweep(self, near: Neighbours) -> list[np.ndarray]:
        """Move the support, then τ and λ. Returns the support after each move."""
        supports = []
        for kind, place, pick in self.rng.random((max(_SWEEP, len(near.support)), 3)):
            size = len(near.support)
            slot = None if kind < _BIRTHS else int(place * size)
            if slot is None or size:
                # The odds of choosing this move from a full slot, against from an empty one.
                chosen = (1 - _BIRTHS) / _BIRTHS / (size + (slot is None))
                odds, empty = near.odds(slot, math.log(chosen))
                total = odds.cumsum()
                column = int(total.searchsorted(pick * (total[-1] + empty)))
                if slot is None or column != near.support[slot]:
                    if slot is not None:
                        near.drop(slot)
                    if column < len(odds):
                        near.add(column)
            supports.append(self.columns[near.support])
        self._retune(np.array(near.support, int))
        return supports

    def _retune(self, support: np.ndarray) -> None:
        """Metropolis steps: a near level of τ, any level, and λ."""
        rng, model, signal = self.rng, self.fit.model, self.fit.signal
        fit = Fit(model, signal, self.fit.choice._replace(support=support))
        for kind in range(3):
            _, level, log_gain = fit.choice
            if kind == 0:
                level += int(rng.choice([-2, -1, 1, 2]))
            elif kind == 1:
                level = int(rng.integers(len(model.backgrounds)))
            else:
                log_gain += rng.standard_cauchy() * 2 / math.sqrt(len(support) + 1)
            if 0 <= level < len(model.backgrounds) and _LOG_GAINS[0] < log_gain < _LOG_GAINS[1]:
                other = Fit(model, signal, Choice(support, level, log_gain))
                if other.log_posterior - fit.log_posterior > -rng.exponential():
                    fit = other
        self.fit, self.best = fit, max(self.best, fit.log_posterior)

    def settle(self, moves: int) -> None:
        """Run for rounds of so many moves until the posterior stops rising."""
        for _ in range(12):
            self.scan()
            before, done = self.best, 0
            while done < moves:
                done += len(self.sweep(Neighbours(self.fit)))
            if self.best < before + _STUCK / 2:
                break
        self.scan()


def _moments(near: Neighbours) -> np.ndarray:
    centre, variance = near.cavity()
    return np.stack([near.inclusion(), centre, variance])


def _start(model: Model, signal: Signal, support: np.ndarray) -> Fit:
    """This support, with a τ and a λ that suit it."""
    if not len(support):
        levels = range(0, len(model.backgrounds), 3)
        fits = (Fit(model, signal, Choice(support, level, 3.0)) for level in levels)
        return max(fits, key=lambda fit: fit.log_posterior)
    fit = Fit(model, signal, Choice(support, 0, _LOG_GAINS[1]))
    for _ in range(2):
        gain = squared(fit.solve()[0]).mean() / fit.noise_variance
        log_gain = float(np.clip(math.log1p(gain), 2, _LOG_GAINS[1] - 1))
        fit = Fit(model, signal, Choice(support, 0, log_gain))
    return fit


def sample(model: Model, signal: Signal, active: Tensor, moves: int) -> Posterior:
    """The posterior, from about so many moves. The same input always gives the same draws.

    Chains start from no column, from those that VAMP finds ``active``, and from every column of a
    small tall matrix, where a difference of close columns may matter though neither does alone.
    """
    rng, count = np.random.default_rng(0), len(model.columns)
    moves = min(moves, _MOVES_PER_COLUMN * count)
    starts, found = [np.arange(0)], np.flatnonzero(active.numpy(force=True) > 0.5)
    if 0 < len(found) < model.rows:
        starts.append(found)
    if len(found) < count <= min(model.rows - 2, 256):
        starts.append(np.arange(count))
    chains = [_Chain(_start(model, signal, support), rng) for support in starts]
    for chain in chains:
        chain.settle(moves // 20)
    best = max(chain.best for chain in chains)
    chains = [chain for chain in chains if chain.best > best - _STUCK]

    first, second = 0 * chains[0].outside, np.zeros(count)
    choices: list[Choice] = []
    supports: list[np.ndarray] = []
    while len(supports) < moves or len(choices) < 4:
        for chain in chains:
            near, moments = Neighbours(chain.fit), chain.outside
            moments[:, chain.columns] = _moments(near)
            choices.append(chain.choice)
            change = moments - first  # Welford's update: the centres' scatter may be tiny.
            first += change / len(choices)
            second += squared(change[1]) * (1 - 1 / len(choices))
            supports += chain.sweep(near)
    variance = first[2].real + second / len(choices)
    return Posterior(first[0].real.clip(0, 1), first[1], variance, choices, supports)
