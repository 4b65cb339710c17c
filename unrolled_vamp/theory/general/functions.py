"""Users' functions: one for all iterations or one for each, checked and differentiated."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from unrolled_vamp.core.checks import check_count
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import seeded
from unrolled_vamp.networks.parts import MAX_DEPTH

Function = Callable[..., Tensor]
Functions = Function | Iterable[Function]


class UserFunctions(nn.Module):
    """A function f(u, *side) with one value for each entry of u, for each iteration."""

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
        # Registered so that their parameters train and move with the recursion.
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
        """Function k at each entry."""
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
