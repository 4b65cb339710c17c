"""What every layer shares: its state, and what a network asks of it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.messages import Message
from unrolled_vamp.operators.base import Problem


class Tuned(NamedTuple):
    """What self-tuning has fitted to each signal, beside the noise."""

    prior: Any
    """The denoiser's fit, or None where only the noise is tuned."""
    likelihood: tuple[Tensor, ...] = ()
    unreachable: Tensor | None = None
    """The energy of y outside the range of A, which can only be noise."""


class State(NamedTuple):
    """What a layer leaves for the next."""

    estimate: Tensor
    """The layer's answer."""
    noisy: Message
    """(r₁, t₁), the denoiser's input."""
    denoised: Tensor
    """x₁, its output. That is the estimate, unless damping or a final stage follows."""
    divergence: Tensor | None = None
    """α₁, unclipped. None where the Onsager rule holds it instead of measuring it."""
    message: Message | None = None
    """(r₂, t₂), for the next linear stage. None at a start at the denoiser."""
    output: Message | None = None
    """The message about A x: the belief (p₁, v₁) under a likelihood, and AMP's residual."""
    noise_variance: Tensor | None = None
    """σ², shaped (*batch, 1), where the layers have found one to replace the call's."""
    tuned: Tuned | None = None
    memory: Any = None
    """What else the Onsager rule carries along."""

    @classmethod
    def before(cls, message: Message, problem: Problem, **fields: Any) -> "State":
        """The state from which a first layer starts at its linear stage."""
        zeros = message._replace(value=problem.zeros())
        return cls(zeros.value, zeros, zeros.value, None, message, **fields)

    def noise_in(self, problem: Problem) -> Tensor:
        """The σ² in force: that which the layers have found, or else the problem's."""
        return problem.noise_variance if self.noise_variance is None else self.noise_variance


class Layer(nn.Module):
    """One iteration: a pure step ``layer(state, problem) -> state``."""

    denoiser: Denoiser

    def denoise(self, noisy: Message, state: State, problem: Problem) -> State:
        """The state with the denoiser's answer to ``noisy``."""
        side = () if problem.side is None else (problem.side,)
        value, divergence = self.denoiser(noisy, *side)
        return State(value, noisy, value, divergence, *state[4:])

    def onsager(self, state: State) -> Tensor | None:
        """The α by which it corrects the denoiser's answer in this state."""
        return state.divergence

    def clipped(self, state: State, problem: Problem) -> Tensor:
        """Where a guard or a bound acted in the step that left this state, shaped as a variance."""
        return torch.zeros_like(state.noisy.variance, dtype=torch.bool)

    @property
    def mixes_layers(self) -> bool:
        """Whether its result depends on how the errors of earlier layers are correlated."""
        return True

    def outside_theory(self) -> str | None:
        """Why state evolution does not hold for it, if it does not."""
        return f"it has layers of type {type(self).__name__}"


def has_moved(part: nn.Module | None) -> bool:
    """Whether training has changed a part, all of whose weights start at zero."""
    return part is not None and any(weight.any() for weight in part.parameters())
