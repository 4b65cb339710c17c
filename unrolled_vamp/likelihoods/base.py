"""What generalized VAMP asks of a likelihood."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from unrolled_vamp.core.checks import check_number
from unrolled_vamp.core.chunks import chunks
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import FALLBACK_DIVERGENCE, Correction, Groups, Message, extrinsic
from unrolled_vamp.core.tensors import (
    TensorLike,
    abs2,
    as_tensor,
    is_concrete,
    is_eager_on_cpu,
    normal_like,
    seeded,
    to_precision,
)
from unrolled_vamp.operators.base import Problem

# Quadrature holds several temporaries of up to 64 nodes for each measurement. This figure stands
# for all of them, and was chosen by experiment.
_QUADRATURE_ENTRIES = 256


class Likelihood(nn.Module):
    """y = f(z + w), entry by entry, for z = A x and Gaussian w of variance ``noise_variance``.

    A new likelihood defines :meth:`distort`, which is f and may be random, and :meth:`correct`.
    Sampling, training and state evolution follow from those two. A "belief" is the solver's current
    Gaussian estimate of z: a message (p, v) that stands for z ~ N(p, v).
    """

    keeps_parts: bool = False
    """Whether f acts separately on the real and on the imaginary part of z."""
    fits_noise: bool = True
    """Whether σ² can be identified from y, so that self-tuning estimates it."""
    keeps_units: bool = True
    """Whether y has the scale of z. If it does not, :meth:`power` estimates the scale of z."""
    needs_start: bool = False
    """Whether p = 0 is a fixed point, so that the solver needs the initializer :meth:`start`."""
    evens_rows: bool = False
    """Whether scaling a row of A scales its y alike, and the solver needs rows of one length."""
    depth: int = 0
    """The least default depth of a network with this likelihood."""
    damping: float = 1.0
    """The greatest default ``damping``, the weight of a new message, of such a network."""

    def __init__(self, noise_variance: float = 0.0) -> None:
        super().__init__()
        self.noise_variance = check_number("noise_variance", noise_variance, low=0)

    def distort(self, noisy: Tensor, generator: torch.Generator | None) -> Tensor:
        """The measurements f(z + w). Any random numbers come from the CPU ``generator``."""
        raise NotImplementedError

    def correct(self, y: Tensor, message: Message, noise_variance: Tensor) -> Correction:
        """For each entry with z ~ N(p, v): E[z | y] − p, α = Var[z | y] / v, and 1 − α.

        Use the ``noise_variance`` given here: a call or training may have changed it.
        """
        raise NotImplementedError

    def with_gains(self, y: Tensor, gains: Tensor) -> Tensor:
        """What y would have been, had A x and its noise been multiplied by these ``gains``.

        Weights need this. By default only gains of 1, and of 0 for a missing reading, are known.
        """
        is_valid = (gains == 0) | (gains == 1)
        if is_eager_on_cpu(is_valid) and not is_valid.all():
            raise InputError(
                f"Under a {type(self).__name__} likelihood, each weight must be 1, or 0 for a "
                "measurement that is missing."
            )
        return y.where(is_valid, torch.nan)

    def check(self, y: Tensor) -> Tensor:
        """y in the form that :meth:`correct` takes, or an error if f cannot give such values.

        NaN and infinity pass. They make the estimate of their own signal NaN, and leave the rest of
        the batch alone.
        """
        return y

    def power(self, y: Tensor, groups: Groups) -> Tensor | None:
        """The mean square of z that y suggests, or None if y says nothing of z's size."""
        return groups.mean(abs2(y))

    def start(self, problem: Problem, mean: Tensor) -> Message:
        """The first belief about z, for a likelihood that ``needs_start``. ``mean`` is E[x]."""
        raise NotImplementedError

    def aligned(self, estimate: Tensor, x: Tensor, axes: int = 1) -> Tensor:
        """The estimate times the sign or phase that brings it nearest to x, if y leaves that open.

        Signals lie along the last ``axes`` axes.
        """
        return estimate

    def misfit(self, y: Tensor, belief: Message, noise_variance: Tensor, *fitted: Tensor) -> Tensor:
        """How far each entry of the belief's mean is from the z that explain y, squared."""
        return abs2(self.correct(y, belief, noise_variance, *fitted).step)

    def first_fit(self, problem: Problem) -> tuple[Tensor, ...]:
        """The ``fitted`` parameters with which self-tuning begins: see :meth:`refit`."""
        return ()

    def refit(
        self, y: Tensor, belief: Message, noise_variance: Tensor, fitted: tuple[Tensor, ...]
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """One step of EM for each signal. Returns the new σ² and the new ``fitted``.

        The step is σ² ← σ² ⟨|E[z | y] − p|²⟩ / (v ⟨1 − α⟩), limited to a factor of 4 either way.
        ``fitted`` holds any further parameters that a subclass estimates, which are passed on to
        :meth:`correct`. At the first layer it is :meth:`first_fit`.
        """
        if not self.fits_noise:
            return noise_variance, fitted
        step, _, complement = self.correct(y, belief, noise_variance, *fitted)
        moved = belief.groups.mean(abs2(step)) / belief.variance
        expected = belief.groups.mean(complement.expand(step.shape)).clamp_min(1e-12)
        return noise_variance * (moved / expected).clamp(0.25, 4), fitted

    def sample(
        self,
        z: TensorLike,
        generator: torch.Generator | int | None = None,
        noise_variance: float | None = None,
    ) -> Tensor:
        """Draw y for z = A x, from a CPU generator or a seed, by default with its own σ²."""
        z, generator = as_tensor(z, "z"), seeded(generator, "likelihood")
        variance = self.noise_variance if noise_variance is None else noise_variance
        deviation = check_number("noise_variance", variance, low=0) ** 0.5
        return self.distort(z + deviation * normal_like(z, generator), generator)

    def forward(
        self, y: Tensor, message: Message, noise_variance: Tensor, *fitted: Tensor
    ) -> Message:
        """The Onsager step from (p₁, v₁) to (p₂, v₂): y, restated as z plus Gaussian noise."""
        step, *shares = self.correct(y, message, noise_variance, *fitted)
        step = step.where(y.isfinite(), torch.nan)  # A converter would read NaN as some level.
        divergence, complement = (message.groups.mean(s.expand(step.shape)) for s in shares)
        # The Onsager step divides by 1 − α, which is not positive if y widens the belief.
        usable = complement > torch.finfo(complement.dtype).eps ** 2
        divergence = divergence.where(usable, FALLBACK_DIVERGENCE)
        complement = complement.where(usable, 1 - FALLBACK_DIVERGENCE)
        return extrinsic(Correction(step, divergence, complement), message)


def with_input_noise(moments: Correction, variance: Tensor, noise_variance: Tensor) -> Correction:
    """The posterior of z, from the ``moments`` of u = z + w, in the precision of ``variance``.

    The belief is z ~ N(p, v), so u ~ N(p, v + σ²). Given u, z is Gaussian with the mean
    p + g (u − p) and the variance g σ², where g = v / (v + σ²).
    """
    step, divergence, complement = (to_precision(moment, variance) for moment in moments)
    total = variance + noise_variance
    gain = variance / total
    return Correction(gain * step, noise_variance / total + gain * divergence, gain * complement)


def by_quadrature(moments: Callable[..., Correction], *fields: Tensor) -> Correction:
    """Apply a costly entrywise function in float64. On a CPU, it runs in cache-sized chunks."""
    fields = torch.broadcast_tensors(*(field.double() for field in fields))
    if not all(map(is_eager_on_cpu, fields)):
        return moments(*fields)
    results = map(moments, *(chunks(field.flatten(), _QUADRATURE_ENTRIES) for field in fields))
    return Correction(*(torch.cat(f).view(fields[0].shape) for f in zip(*results, strict=True)))


def check_possible(y: Tensor, possible: Tensor, expected: str) -> Tensor:
    """y, or an error that shows its first finite entry at which ``possible`` is False."""
    wrong = y.isfinite() & ~possible
    if is_concrete(wrong) and wrong.any():
        place = wrong.nonzero()[0].tolist()
        raise InputError(f"y holds {y[tuple(place)].item():g} at index {place}, but {expected}")
    return y
