"""Signals like those of a call, measured as those were: the draws of a parametric bootstrap."""

import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.tensors import abs2, normal_like, seeded
from unrolled_vamp.layers.base import has_moved
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.iterative import confine
from unrolled_vamp.operators.product import Product, with_gains
from unrolled_vamp.priors.base import Prior

Result = TypeVar("Result")

# With this many draws, a simulation costs less than recovering 100 signals twice. Long signals
# average over more entries, so they get only as many draws as hold this many entries.
_DRAWS, _DRAWN_ENTRIES = 64, 2**17
_PICTURES = 2  # A picture is slow to recover, and holds many patches to average over.
_REMEMBERED = 8  # A network remembers this many results.
_MEMORY: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def draw_count(operator: Operator) -> int:
    """How many signals to simulate. With one operator for each signal, each gets as many."""
    wanted = max(1, min(_DRAWS, _DRAWN_ENTRIES // operator.columns))
    operators = math.prod(operator.batch_shape)
    return math.ceil(wanted / operators) * operators


def with_fewer_gains(operator: Operator) -> Operator:
    """The operator, or if it has gains for more signals than are simulated, those of only some."""
    inner, count = operator.unweighted, draw_count(operator.unweighted)
    is_many = not inner.batch_shape and math.prod(operator.batch_shape) > count
    if not (isinstance(operator, Product) and is_many):
        return operator
    ones = torch.ones(operator.output_shape, dtype=torch.float64, device=operator.device)
    gains = operator.outer.product(ones).reshape(-1, *ones.shape)
    return with_gains(spread_over(gains, count), inner)


def spread_over(batch: Tensor, count: int) -> Tensor:
    """``count`` items of a batch, evenly spaced, with repeats if it has fewer."""
    return batch[torch.arange(count, device=batch.device) * len(batch) // count]


def prior_draws(prior: Denoiser, count: int, estimate: Tensor) -> Tensor | None:
    """Draws from the prior, if it can draw, in the units of the estimates (signals, *shape)."""
    generator = seeded(0, "simulation")
    if isinstance(prior, Prior):
        if has_moved(prior):  # Training has made it one layer's shrinker, and no model of x.
            return None
        x = prior.sample((count, *estimate.shape[1:]), generator, estimate.dtype).to(estimate)
    elif (sample := getattr(prior, "sample", None)) is not None:
        x = remembered(prior, count, lambda: sample(count, generator)).to(estimate)
        x = x.reshape(count, *estimate.shape[1:])  # A matrix takes the prior's signals flat.
    else:
        return None
    # The scale is a power of ten, so that like batches get the same draws.
    ratio = abs2(estimate).flatten(1).mean(1).median() / abs2(x).mean()
    return x * 10 ** (ratio.log10() / 2).nan_to_num(0, 0, 0).round()


def shuffled_draws(
    estimate: Tensor, count: int, is_separable: bool, likelihood: Likelihood | None
) -> Tensor:
    """Draws made from estimates (signals, *shape), for a prior that is fitted or cannot draw.

    Each is an estimate, moved by a symmetry of the prior: any permutation if its entries are
    independent, and otherwise a circular shift. That takes what the operator has measured well to
    where it may measure badly, as in the equivariant bootstrap of Tachella and Pereyra (2024).
    A likelihood may hide the size of x, so under one the draws are also scaled by ½ to 2.
    """
    generator, size = seeded(0, "simulation"), estimate[0].numel()
    if is_separable:
        order = torch.rand(count, size, generator=generator).argsort(1)
    else:
        order = (torch.arange(size) + torch.randint(size, (count, 1), generator=generator)) % size
    x = spread_over(estimate, count).flatten(1).gather(1, order.to(estimate.device))
    if likelihood is not None:
        x = x * 2 ** (2 * torch.rand(count, 1, generator=generator) - 1).to(x.real)
    return x.reshape(count, *estimate.shape[1:])


def transposed_draws(estimate: Tensor, operator: Operator) -> Tensor:
    """Draws made from estimated pictures, by transposing them.

    That brings edges of the directions that a scan has measured to those that it has missed.
    """
    count = (
        math.prod(operator.batch_shape) if operator.batch_shape else min(len(estimate), _PICTURES)
    )
    return confine(operator, transposed(spread_over(estimate, count)))


def transposed(pictures: Tensor) -> Tensor:
    """The transposes. One that is not square is continued periodically and cut to its old shape."""
    height, width = pictures.shape[-2:]
    rows, columns = torch.arange(height) % width, torch.arange(width) % height
    return pictures.mT[..., rows[:, None], columns]


def measure(z: Tensor, noise_variance: Tensor, likelihood: Likelihood | None) -> Tensor:
    """y for z = A x. The ``noise_variance`` broadcasts against z."""
    generator = seeded(0, "simulated noise")
    noisy = z + noise_variance.sqrt().to(z.real) * normal_like(z, generator)
    return noisy if likelihood is None else likelihood.distort(noisy, generator)


def remembered(module: nn.Module, key: Hashable, compute: Callable[[], Result]) -> Result:
    """``compute()``, or what it gave before for this key while the module had these weights."""
    key = key, sum(float(weight.double().sum()) for weight in module.parameters())
    memory = _MEMORY.setdefault(module, {})
    if key not in memory:
        if len(memory) == _REMEMBERED:
            del memory[next(iter(memory))]
        memory[key] = compute()
    return memory[key]
