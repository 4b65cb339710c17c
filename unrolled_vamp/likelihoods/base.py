"""What generalized VAMP asks of a likelihood."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from unrolled_vamp.core.checks import check_number
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Correction, Groups, Message, extrinsic
from unrolled_vamp.core.tensors import (
    TensorLike,
    abs2,
    as_tensor,
    is_concrete,
    is_eager_on_cpu,
    seeded,
)
from unrolled_vamp.operators.base import Problem

_PIECE = 2048


class Likelihood(nn.Module):
    """y = f(z + w), entry by entry, for z = A x and Gaussian w of variance ``noise_variance``.

    A new likelihood defines :meth:`distort`, which is f and may be random, and :meth:`correct`.
    Sampling, training and state evolution follow from those two.
    """

    keeps_parts: bool = False
    """Whether the real and the imaginary part of z each give their own part of y."""
    fits_noise: bool = True
    """Whether y can tell σ², so that self-tuning fits it."""
    keeps_units: bool = True
    """Whether y is as large as z. If not, :meth:`power` says how large z is."""
    needs_start: bool = False
    """Whether y says nothing under a belief centred on 0. If so, it defines :meth:`start`."""
    depth: int = 0
    """The least depth that it needs, for a network that is given none."""
    damping: float = 1.0
    """The greatest weight of a new message that it bears, for a network that is given none."""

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

    def check(self, y: Tensor) -> Tensor:
        """y in the form that :meth:`correct` takes, or an error if f cannot give such values."""
        return y

    def power(self, y: Tensor, groups: Groups) -> Tensor | None:
        """The mean square of z that y suggests, or None if y says nothing of z's size."""
        return groups.mean(abs2(y))

    def start(self, problem: Problem, mean: Tensor) -> Message:
        """The first belief (p₁, v₁) about z, where it ``needs_start`` and x has this ``mean``."""
        raise NotImplementedError

    def aligned(self, estimate: Tensor, x: Tensor, axes: int = 1) -> Tensor:
        """The estimate with the sign or phase nearest x's, if y cannot tell those.

        Signals lie along the last ``axes`` axes.
        """
        return estimate

    def misfit(self, y: Tensor, belief: Message, noise_variance: Tensor) -> Tensor:
        """Each entry's squared distance from the z that fit y, under a vague belief around it."""
        return abs2(self.correct(y, belief, noise_variance).step)

    def refit(
        self, y: Tensor, belief: Message, noise_variance: Tensor, fitted: tuple[Tensor, ...]
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """A step of EM for each signal: σ² ← σ² ⟨|E[z | y] − p|²⟩ / (v ⟨1 − α⟩), and ``fitted``.

        That holds any further arguments of :meth:`correct`. It is empty at first.
        """
        if not self.fits_noise:
            return noise_variance, fitted
        step, _, complement = self.correct(y, belief, noise_variance)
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
        divergence, complement = (message.groups.mean(s.expand(step.shape)) for s in shares)
        # Where y widens the belief instead of narrowing it, step well back from α = 1.
        usable = complement > torch.finfo(complement.dtype).eps ** 2
        divergence, complement = divergence.where(usable, 0.95), complement.where(usable, 0.05)
        return extrinsic(Correction(step, divergence, complement), message)


def in_pieces(moments: Callable[..., Correction], *fields: Tensor) -> Correction:
    """``moments`` of each entry in float64. On a CPU, a few at a time, to stay in cache."""
    fields = torch.broadcast_tensors(*(field.double() for field in fields))
    if not all(map(is_eager_on_cpu, fields)) or fields[0].numel() <= _PIECE:
        return moments(*fields)
    pieces = map(moments, *(field.flatten().split(_PIECE) for field in fields))
    return Correction(*(torch.cat(f).view(fields[0].shape) for f in zip(*pieces, strict=True)))


def normal_like(z: Tensor, generator: torch.Generator | None) -> Tensor:
    """Standard normal entries, complex if z is, that are the same on any device."""
    return torch.randn(z.shape, dtype=z.dtype, generator=generator).to(z.device)


def refuse(y: Tensor, wrong: Tensor, expected: str) -> None:
    """Raise an error that shows the first wrong measurement, if there is one."""
    if is_concrete(wrong) and wrong.any():
        place = wrong.nonzero()[0].tolist()
        raise InputError(f"y holds {y[tuple(place)].item():g} at index {place}, but {expected}")
