"""Whether y can show a denoiser's error: only if the operator spreads each entry over all of y."""

import math

import torch
from torch import Tensor

from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import abs2, seeded
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.operators.matrices.balanced import Balanced

_IMPULSES = 5
_ALIKE = 0.45


def hides_errors(problem: Problem, solves: bool) -> Tensor:
    """Whether some entries are not measured at all, or are confused with their neighbours.

    Both are seen in what the linear stage gives for a few test signals. Shaped (*batch_shape,).
    """
    operator, like = problem.operator, problem.zeros()
    if isinstance(operator, Balanced):
        operator = operator.operator
    shape, generator = operator.input_shape, seeded(0, "mixing")
    places = torch.randint(operator.columns, (_IMPULSES, 1), generator=generator)
    impulses = torch.zeros(_IMPULSES, operator.columns).scatter(1, places, 1.0)
    tests = torch.cat([impulses, torch.randn(2, operator.columns, generator=generator)]).to(like)
    batch = (len(tests), *operator.batch_shape)
    tests = tests.reshape(-1, *(1,) * (len(batch) - 1), *shape).expand(*batch, *shape)
    y, ones = operator.product(tests), problem.power.new_ones(*batch, 1)
    ridge = ones * operator.energy(y) * (0.01 / operator.columns)
    zeros = Message(torch.zeros_like(tests), operator.per_signal(ones), operator.groups)
    back = (
        operator.step(zeros, operator.prepare(y), ridge) if solves else operator.adjoint_product(y)
    )
    echoes = abs2(back).flatten(-len(shape))
    seen = echoes[_IMPULSES:].sum(0)
    is_blind = (seen <= 1e-12 * seen.mean(-1, keepdim=True)).any(-1)
    if operator.columns < 2:
        return is_blind
    first, second = echoes[:_IMPULSES].topk(2).values.unbind(-1)
    # Under a random matrix the other entries' squares, beside the impulse's own, are near 1/M.
    chance = (2 * math.log(operator.columns) + 4) / operator.rank
    are_confused = second > max(_ALIKE**2, chance) * first
    return is_blind | (2 * are_confused.sum(0) > _IMPULSES)
