"""Starts: the state before a VAMP network's first layer."""

from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Bounds, Message
from unrolled_vamp.core.tensors import as_tensor, is_eager_on_cpu, to_precision
from unrolled_vamp.layers.base import State
from unrolled_vamp.operators.base import Problem


def moment_start(moments: tuple[Tensor, Tensor] | None, problem: Problem, bounds: Bounds) -> State:
    """(r₂, t₂) is the prior's mean and variance, or else 0 and the power that y suggests."""
    operator, value, variance = problem.operator, problem.zeros(), problem.power
    if operator.broadcasts:  # All signals start at one r₂, so the first product is needed once.
        value = value.new_zeros(operator.input_shape)
    if moments is not None:
        mean, spread = (to_precision(moment, variance) for moment in moments)
        value, variance = value + mean, spread.expand(variance.shape)
    first = bounds.clip_variance(Message(value, variance, operator.groups), problem.power)
    return State.before(first, problem)


def given_start(message: Message, problem: Problem) -> State:
    """A start at the denoiser, from the user's (r₁, t₁)."""
    zeros, power, groups = problem.zeros(), problem.power, problem.operator.groups
    value = as_tensor(message[0], "start's value").to(zeros.device)
    variance = as_tensor(message[1], "start's variance").to(power)
    if variance.shape == zeros.shape[: -groups.axes]:
        variance = variance.reshape(power.shape)
    if value.is_complex() and not zeros.is_complex():
        raise InputError("start is complex, but A and y are real. Pass a complex y.")
    if is_eager_on_cpu(variance) and not (variance > 0).all():
        raise InputError("start's variance must be above 0.")
    try:
        given = Message(
            value.to(zeros.dtype).expand(zeros.shape), variance.expand(power.shape), groups
        )
    except RuntimeError:
        raise InputError(
            f"start must be a value of shape {tuple(zeros.shape)} and one variance per signal, not "
            f"of shapes {tuple(value.shape)} and {tuple(variance.shape)}."
        ) from None
    return State(given.value, given, given.value)
