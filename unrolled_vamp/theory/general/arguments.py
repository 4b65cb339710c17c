"""Checks and conversions for what a user passes to a general recursion."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unrolled_vamp.core.checks import check_count, check_finite
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import as_tensor, seeded
from unrolled_vamp.networks.parts import MAX_DEPTH
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.matrices.matrix import Matrix

SAMPLES = 2**18
"""The default number of samples in a limit, at which an expectation errs by about 0.2%."""

Function = Callable[..., Tensor]
Functions = Function | Iterable[Function]


class UserFunctions(nn.Module):
    """The user's function f(u, *side) for each iteration, which maps u to a tensor of its shape.

    ``functions`` is one function that all iterations share, or a list with one for each.
    """

    def __init__(self, name: str, functions: Functions, depth: int) -> None:
        super().__init__()
        check_count("depth", depth, high=MAX_DEPTH)
        shared = callable(functions) and not isinstance(functions, nn.ModuleList)
        listed: Any = [functions] * depth if shared else functions
        self.name, self.functions = name, list(listed) if isinstance(listed, Iterable) else []
        if len(self.functions) != depth or not all(map(callable, self.functions)):
            raise InputError(
                f"{name} must be one function, or a list of {depth}: one for each iteration."
            )
        # Modules are registered, so that their parameters train and move with the recursion.
        self.learned = nn.ModuleList(f for f in self.functions if isinstance(f, nn.Module))

    def forward(self, k: int, u: Tensor, *side: Any) -> tuple[Tensor, Tensor]:
        """The value and the derivative of function k at each entry.

        The derivative is p · Jᵀp for a ±1 probe p. That is exact for a diagonal Jacobian J, and
        for any other function its mean still estimates the divergence.
        """
        bits = torch.randint(2, u.shape[-1:], generator=seeded(k, f"probe of {self.name}"))
        probe = (2 * bits - 1).to(u).expand_as(u)
        value, pull_back = torch.func.vjp(lambda u: self.value(k, u, *side), u)[:2]
        slope = probe * pull_back(probe)[0]
        if not (value.isfinite().all() and slope.isfinite().all()):
            raise InputError(
                f"{self.name} or its derivative is not finite at iteration {k}, where its largest "
                f"argument is {float(u.detach().abs().max()):.3g}. The recursion has diverged, or "
                "the function is not Lipschitz."
            )
        return value, slope

    def value(self, k: int, u: Tensor, *side: Any) -> Tensor:
        """The value of function k at each entry, after a check of its shape."""
        try:
            value = self.functions[k](u, *side)
        except (RuntimeError, TypeError) as error:
            raise InputError(
                f"{self.name} failed at iteration {k}: {error}\nIt is called with {1 + len(side)} "
                f"arguments, the first of shape {tuple(u.shape)}, and must use torch functions."
            ) from error
        shape = tuple(value.shape) if isinstance(value, Tensor) else None
        if not shape or shape != u.shape[-len(shape) :]:
            found = f"a {type(value).__name__}" if shape is None else f"shape {shape}"
            raise InputError(
                f"{self.name} returned {found} at iteration {k} for an argument of shape "
                f"{tuple(u.shape)}. It must return a tensor with one value for each entry."
            )
        return value.to(u.dtype).expand_as(u)


def real_vectors(name: str, values: Any) -> Tensor:
    """The argument as a real, finite tensor of shape (*batch, N)."""
    tensor = check_finite(name, values)
    if tensor.is_complex():
        raise InputError(f"The general recursions are real, but {name} is complex.")
    if tensor.ndim == 0 or tensor.shape[-1] == 0:
        raise InputError(f"{name} must be a vector, but its shape is {tuple(tensor.shape)}.")
    return tensor


def operator_for(matrix: Any, start: Tensor, *, square: bool) -> Operator:
    """An array or an operator as an operator, if its shape fits ``start``."""
    if not isinstance(matrix, Operator):
        matrix = Matrix(real_vectors("matrix", matrix).to(start))
    shape, size = (*matrix.output_shape, *matrix.input_shape), start.shape[-1]
    if shape[1:] != (size,) or (square and shape[0] != size):
        wanted = f"({size if square else 'rows'}, {size})"
        raise InputError(f"start has {size} entries, so the matrix must be {wanted}, not {shape}.")
    return matrix


def side_information(side: Any) -> Any:
    """``side`` with its NumPy arrays turned into tensors. Anything else is passed on unchanged."""
    if type(side) in (tuple, list):
        return type(side)(map(side_information, side))
    return as_tensor(side, "side") if isinstance(side, np.ndarray) else side


def repeated(start: Any, samples: int) -> Tensor:
    """Enough copies of ``start``, along a new first axis, to hold ``samples`` entries in all."""
    values = real_vectors("start", start).double()
    samples = check_count("samples", samples, low=2**10, high=2**26)
    copies = math.ceil(samples / check_count("The number of entries in start", values.numel()))
    return values.expand(copies, *values.shape)
