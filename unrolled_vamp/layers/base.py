"""What every layer shares: its state, and what a network asks of it."""

from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.messages import Message
from unrolled_vamp.operators.base import Problem

Part = TypeVar("Part")


class Tuned(NamedTuple):
    """What self-tuning has fitted to each signal, beside the noise variance."""

    prior: Any
    """The fitted prior, or None for a denoiser that has nothing to fit."""
    likelihood: tuple[Tensor, ...] = ()
    """The likelihood's fitted parameters."""
    unreachable: Tensor | None = None
    """The energy of y outside the range of A, which can only be noise."""


class State(NamedTuple):
    """What a layer leaves for the next. It is never changed in place.

    A part of the solver that must remember something, such as a rule, defines a type for that and
    keeps one value of the type in the state.

    >>> class Count(NamedTuple):
    ...     layers: int
    >>> x = torch.zeros(3)
    >>> state = State(estimate=x, noisy=Message(x, torch.ones(1)), denoised=x)
    >>> state.find(Count), state.keeping(Count(1)).get(Count)
    (None, Count(layers=1))
    """

    estimate: Tensor
    """The layer's answer x̂."""
    noisy: Message
    """(r₁, t₁), the denoiser's input."""
    denoised: Tensor
    """x₁, the denoiser's output. It is the estimate, unless damping or a final stage follows."""
    divergence: Tensor | None = None
    """α₁, before any bound. It is None under a rule that does not measure it."""
    message: Message | None = None
    """(r₂, t₂), the next linear stage's input. It is None in a start at the denoiser."""
    output: Message | None = None
    """The message about A x: the belief (p₁, v₁) under a likelihood, or AMP's residual."""
    noise_variance: Tensor | None = None
    """σ², shaped (*batch, 1), if the start or the layers have estimated it."""
    tuned: Tuned | None = None
    is_exact: bool = False
    """Whether the estimate is the exact posterior mean, which no layer can improve."""
    parts: tuple[Any, ...] = ()
    """The states of the solver's parts, at most one of each type."""

    @classmethod
    def before(cls, message: Message, problem: Problem, **fields: Any) -> "State":
        """The state from which a first layer starts at its linear stage, with this (r₂, t₂)."""
        zeros = message._replace(value=problem.zeros())
        return cls(
            estimate=zeros.value, noisy=zeros, denoised=zeros.value, message=message, **fields
        )

    def noise_in(self, problem: Problem) -> Tensor:
        """The σ² in force: the estimated one, or else the problem's."""
        return problem.noise_variance if self.noise_variance is None else self.noise_variance

    def find(self, kind: type[Part]) -> Part | None:
        """The part's state of this type, if there is one."""
        for part in self.parts:
            if isinstance(part, kind):
                return part
        return None

    def get(self, kind: type[Part]) -> Part:
        """The part's state of this type, which must be there."""
        part = self.find(kind)
        assert part is not None, f"The state holds no {kind.__name__}."
        return part

    def without(self, kind: type) -> "State":
        """This state, less the part's state of this type."""
        return self._replace(parts=tuple(p for p in self.parts if not isinstance(p, kind)))

    def keeping(self, part: Any) -> "State":
        """This state, with ``part`` in place of any earlier value of its type."""
        return self._replace(parts=(*self.without(type(part)).parts, part))


class Layer(nn.Module):
    """One iteration: a pure step ``layer(state, problem) -> state``."""

    denoiser: Denoiser

    def denoise(self, noisy: Message, state: State, problem: Problem) -> State:
        """The state with the denoiser's answer to ``noisy``."""
        side = () if problem.side is None else (problem.side,)
        value, divergence = self.denoiser(noisy, *side)
        return state._replace(estimate=value, noisy=noisy, denoised=value, divergence=divergence)

    def onsager(self, state: State) -> Tensor | None:
        """The α with which the layer corrects the denoiser's answer in this state."""
        return state.divergence

    def clipped(self, state: State, problem: Problem) -> Tensor:
        """Where a guard or a bound acted in the step that left this state, shaped as a variance."""
        return torch.zeros_like(state.noisy.variance, dtype=torch.bool)

    @property
    def mixes_layers(self) -> bool:
        """Whether its result depends on how the errors of earlier layers are correlated."""
        return True

    def outside_theory(self) -> str | None:
        """Why state evolution does not hold for this layer, or None if it does."""
        return f"it has layers of type {type(self).__name__}"


def has_moved(part: nn.Module | None) -> bool:
    """Whether training has changed a part, all of whose weights start at zero."""
    return part is not None and any(weight.any() for weight in part.parameters())
