"""How much louder or quieter than a prior's examples a measured signal is.

A signal's level is its mean square. y shows only part of it, and how large a part depends on how
the operator lies to the signals: a few broad filters pass nearly all of a positive spectrum, and
differences pass none of its mean. So the energy that y shows is compared with the energy that the
examples would show under the same operator.
"""

import torch
from torch import Tensor

from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import abs2, to_precision
from unrolled_vamp.operators.base import Problem

# The least, the median and the greatest mean square of an example.
Levels = tuple[float, ...]

# An unknown noise is taken to be 20 dB below the measured variation. The estimate of the level
# then ignores the weak modes, which would amplify the noise.
_ASSUMED_NOISE = 1e-2
# An entry is faint if its column is under half the columns' root mean square length.
_FAINT_WEIGHT = 0.25


def levels_of(signals: Tensor) -> Levels:
    """The least, the median and the greatest mean square of the signals that are not zero."""
    squares = abs2(signals).mean(1)
    squares = squares[squares > 0]
    return float(squares.min()), float(squares.median()), float(squares.max())


def gain_beyond(
    levels: Levels,
    ratio: Tensor,
    visible: Tensor,
    share: Tensor,
    power: Tensor | float,
    length: int,
    faint: Tensor | float = 0.0,
) -> Tensor:
    """Each signal's amplitude over the median example's, or 1 if an example could be as loud.

    Args:
        ratio: the energy of a linear estimate of the signal, over its mean for the examples.
        visible: that mean, per entry.
        share: the fraction of the signal's ``length`` dimensions that the estimate covers.
        power: the examples' mean square.
        faint: the part of it that varies freely in entries that y hardly shows.
    """
    low, usual, high = levels
    # A level that is read from d dimensions is uncertain by a factor that falls with √d. The two
    # numbers were chosen by experiment.
    chance = 1.5 + 12 * (share * length).rsqrt()
    # Of energy that the operator misses far more than its share, y says nothing. Such energy, as
    # that of the mean under differences, is taken to be as in the examples.
    hidden = (power - chance * visible / share).clamp_min(faint)
    level = hidden + ratio * (power - hidden)
    is_beyond = (level * chance < low) | (level > chance * high)
    return torch.where(is_beyond, ratio * power / usual, 1.0).clamp_min(1e-12).sqrt().detach()


def gain_of_white_signals(
    levels: Levels, moments: tuple[Tensor, Tensor], problem: Problem
) -> Tensor:
    """:func:`gain_beyond` for signals of mean μ and covariance v I, under any operator.

    The estimate is the LMMSE stage's step W y, so that one strong mode of A does not speak for all.
    For the examples its mean square is ⟨|W A μ|²⟩ + (1 − α) v, where α is the stage's divergence.
    """
    operator, noise = problem.operator, problem.operator.per_signal(problem.noise_variance)
    mean, variance = (to_precision(moment.detach(), noise) for moment in moments)
    power = abs2(mean).mean() + variance.mean()
    row_energy = operator.per_signal(operator.energy(noise) / operator.measurement_count(noise))
    # The stage gets a first guess of the gain, or it would take a loud signal for noise.
    scale = ((problem.power - noise / row_energy) / power).clamp_min(1)
    t = scale * variance.mean()
    if not problem.noise_is_known:
        noise = noise.maximum(_ASSUMED_NOISE * t * row_energy)
    (step, divergence, share), (step_from_mean, _, _) = (
        operator.solve(
            Message(r, t, operator.groups), problem.prepared, operator.signal_mean(noise)
        )
        for r in (problem.zeros(), problem.zeros() + scale.sqrt() * mean)
    )
    # Where A's columns differ in length, the step at each entry is weighted by its precision. A
    # signal that happens to be small at the long columns must not pass for a quiet one.
    weights = divergence.reciprocal() / operator.groups.mean(divergence.reciprocal())
    visible = operator.groups.mean(weights * abs2(step - step_from_mean)) + share * t
    ratio = scale * operator.groups.mean(weights * abs2(step)) / visible
    faint = operator.groups.mean(variance.mean() * (weights < _FAINT_WEIGHT))
    return gain_beyond(levels, ratio, visible / scale, share, power, operator.columns, faint)


def gain_by_energy(levels: Levels, typical: Tensor, problem: Problem) -> Tensor:
    """:func:`gain_beyond` from the energy of y, for signals that are like the ``typical`` ones.

    Those are (count, N). Where one strong mode of A holds most of the energy, theirs varies widely
    by chance, and a signal counts as beyond them only if it is far outside that range.
    """
    operator, y = problem.operator, problem.y
    axes = (1,) * (y.ndim - len(operator.output_shape))
    signals = typical.view(-1, *axes, *operator.input_shape).to(problem.zeros().dtype)
    energies, energy = (operator.sum_measurements(abs2(z)) for z in (operator.product(signals), y))
    least, usual, most = energies.amin(0), energies.mean(0), energies.amax(0)
    # Noise must make no signal loud, and none quiet.
    noise = 3 * operator.measurement_count(y) * problem.noise_variance
    energy = (energy - noise).maximum(energy.minimum(usual))
    share = torch.full_like(energy, operator.rank / operator.columns)
    visible, power = share * usual / operator.energy(y), abs2(typical).mean()
    gain = gain_beyond(levels, energy / usual, visible, share, power, operator.columns)
    is_usual = (energy == 0) | ((energy > least.square() / most) & (energy < 2 * most))
    return operator.per_signal(gain.masked_fill(is_usual, 1))
