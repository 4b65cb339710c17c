"""Draws from the posterior over supports, for matrices whose columns can replace each other.

VAMP gives every entry the same variance, so of two nearly equal columns it is sure of one. This
sampler takes out each effect in turn and puts it back on any column or on none, with the sizes of
all effects integrated out. That is a collapsed Gibbs sampler on the single effects of SuSiE (Wang,
Sarkar, Carbonetto and Stephens 2020). The numbers below were chosen by experiment.
"""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from unrolled_vamp.tasks.sparse.supports import (
    Model,
    Neighbours,
    Signal,
    SupportChoice,
    SupportFit,
    squared,
)

# The fewest moves of the support between two updates of τ and λ.
_SWEEP_MOVES = 16
# The share of moves that offer a new slot, where the others draw a filled one again.
_BIRTH_SHARE = 1 / 3
# A matrix with few columns has few supports, and needs no more moves than this for each column.
_MOVES_PER_COLUMN = 240
# A move costs a product with the candidate columns. These bound their entries and their number.
_CANDIDATE_ENTRIES, _CANDIDATE_RANGE = 3 * 2**18, (512, 2048)
# A chain whose best log posterior is this far behind the best chain's is stuck, and is dropped.
_STUCK_NATS = 10.0
_BURN_IN_ROUNDS = 12
_MAX_LOG_GAIN = 30.0
# The most columns for which a chain starts from all of them.
_MAX_FULL_START = 256


class SupportSamples(NamedTuple):
    """The sampler's draws, and their averages for each unit column."""

    inclusion: np.ndarray
    """P(c ≠ 0 | y), (n,)."""
    centre: np.ndarray
    """An unbiased estimate of each coefficient, on which its confidence interval is centred."""
    centre_variance: np.ndarray
    choices: list[SupportChoice]
    """A chain's state before each sweep."""
    supports: list[np.ndarray]
    """The support after each move."""


class _Chain:
    """A Markov chain over supports. In a wide matrix it moves only among the likeliest columns.

    Attributes:
        whole: the model over all columns. ``fit.model`` holds only the ``candidates``.
        moments: :func:`_moments` for all columns. Those that are no candidates keep the values
            from the last screening.
        best: the highest log posterior so far.
    """

    def __init__(self, fit: SupportFit, rng: np.random.Generator) -> None:
        self.whole, self.fit, self.rng = fit.model, fit, rng
        self.candidates, self.best = np.arange(len(fit.model.columns)), fit.log_posterior
        self.moments = np.zeros((3, len(self.candidates)), fit.signal.modes.dtype)

    @property
    def choice(self) -> SupportChoice:
        """The chain's state, with the support as indices into all columns."""
        return self.fit.choice._replace(support=self.candidates[self.fit.choice.support])

    def screen(self) -> None:
        """Choose as candidates the support and the columns that are likeliest to join it."""
        choice, signal = self.choice, self.fit.signal
        others = int(np.clip(_CANDIDATE_ENTRIES // len(signal.modes), *_CANDIDATE_RANGE))
        if len(self.whole.columns) > (size := len(choice.support) + others):
            self.moments = _moments(Neighbours(SupportFit(self.whole, signal, choice)))
            chances = self.moments[0].real.copy()
            chances[choice.support] = np.inf
            self.candidates = np.sort(np.argsort(-chances, kind="stable")[:size])
            choice = choice._replace(support=self.candidates.searchsorted(choice.support))
            self.fit = SupportFit(self.whole.only(self.candidates), signal, choice)

    def sweep(self, near: Neighbours) -> list[np.ndarray]:
        """Move the support several times, then τ and λ. Returns the support after each move."""
        supports = []
        for kind, place, pick in self.rng.random((max(_SWEEP_MOVES, len(near.support)), 3)):
            size = len(near.support)
            slot = None if kind < _BIRTH_SHARE else int(place * size)
            if slot is None or size:
                # For detailed balance: the odds that this slot is chosen if full, against if empty.
                odds = (1 - _BIRTH_SHARE) / _BIRTH_SHARE / (size + (slot is None))
                column = int(near.chances(slot, math.log(odds)).cumsum().searchsorted(pick))
                if slot is None or column != near.support[slot]:
                    if slot is not None:
                        near.drop(slot)
                    if column < near.count:  # Otherwise the slot stays empty.
                        near.add(column)
            supports.append(self.candidates[near.support])
        self._move_hyperparameters(np.array(near.support, int))
        return supports

    def _move_hyperparameters(self, support: np.ndarray) -> None:
        """Three Metropolis steps, which propose a nearby level of τ, any level of τ, and a λ."""
        rng, model, signal = self.rng, self.fit.model, self.fit.signal
        fit = SupportFit(model, signal, self.fit.choice._replace(support=support))
        for proposal in range(3):
            _, level, log_gain = fit.choice
            if proposal == 0:
                level += int(rng.choice([-2, -1, 1, 2]))
            elif proposal == 1:
                level = int(rng.integers(len(model.backgrounds)))
            else:
                log_gain += rng.standard_cauchy() * 2 / math.sqrt(len(support) + 1)
            if 0 <= level < len(model.backgrounds) and 0 < log_gain < _MAX_LOG_GAIN:
                proposed = SupportFit(model, signal, SupportChoice(support, level, log_gain))
                if proposed.log_posterior - fit.log_posterior > -rng.exponential():
                    fit = proposed
        self.fit, self.best = fit, max(self.best, fit.log_posterior)

    def burn_in(self, moves: int) -> None:
        """Run rounds of this many moves until the log posterior stops rising."""
        for _ in range(_BURN_IN_ROUNDS):
            self.screen()
            before, done = self.best, 0
            while done < moves:
                done += len(self.sweep(Neighbours(self.fit)))
            if self.best < before + _STUCK_NATS / 2:
                break
        self.screen()


def _moments(near: Neighbours) -> np.ndarray:
    """Each column's inclusion, cavity mean and cavity variance, (3, n)."""
    return np.stack([near.inclusion(), *near.cavity()])


def _initial_fit(model: Model, signal: Signal, support: np.ndarray) -> SupportFit:
    """The fit at this support, with a τ and a λ that suit it."""
    if not len(support):
        levels = range(0, len(model.backgrounds), 3)
        fits = (SupportFit(model, signal, SupportChoice(support, level, 3.0)) for level in levels)
        return max(fits, key=lambda fit: fit.log_posterior)
    # Begin at least squares, and set the gain from the size of the coefficients that result.
    fit = SupportFit(model, signal, SupportChoice(support, 0, _MAX_LOG_GAIN))
    for _ in range(2):
        gain = squared(fit.solve()[0]).mean() / fit.noise_variance
        log_gain = float(np.clip(math.log1p(gain), 2, _MAX_LOG_GAIN - 1))
        fit = SupportFit(model, signal, SupportChoice(support, 0, log_gain))
    return fit


def sample(model: Model, signal: Signal, active: Tensor, moves: int) -> SupportSamples:
    """Sample the posterior with about this many moves. The same input gives the same draws.

    One chain starts from the empty support, and one from the columns whose inclusion under VAMP,
    ``active``, is above ½. In a small tall matrix a third starts from all columns, because the
    difference of two close columns may explain y where neither does alone.
    """
    rng, count = np.random.default_rng(0), len(model.columns)
    moves = min(moves, _MOVES_PER_COLUMN * count)
    starts, found = [np.arange(0)], np.flatnonzero(active.numpy(force=True) > 0.5)
    if 0 < len(found) < model.rows:
        starts.append(found)
    if len(found) < count <= min(model.rows - 2, _MAX_FULL_START):
        starts.append(np.arange(count))
    chains = [_Chain(_initial_fit(model, signal, support), rng) for support in starts]
    for chain in chains:
        chain.burn_in(moves // 20)
    best = max(chain.best for chain in chains)
    chains = [chain for chain in chains if chain.best > best - _STUCK_NATS]

    means, scatter = np.zeros_like(chains[0].moments), np.zeros(count)
    choices: list[SupportChoice] = []
    supports: list[np.ndarray] = []
    while len(supports) < moves or len(choices) < 4:
        for chain in chains:
            near = Neighbours(chain.fit)
            chain.moments[:, chain.candidates] = _moments(near)
            choices.append(chain.choice)
            # Welford's update, since the scatter of the centres may be tiny beside their mean.
            change = chain.moments - means
            means += change / len(choices)
            scatter += squared(change[1]) * (1 - 1 / len(choices))
            supports += chain.sweep(near)
    variance = means[2].real + scatter / len(choices)
    return SupportSamples(means[0].real.clip(0, 1), means[1], variance, choices, supports)
