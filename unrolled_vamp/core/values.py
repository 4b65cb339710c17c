"""Fixed and learnable values, which a module can ask for in the precision of its input."""

import copy
import functools
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from unrolled_vamp.core.constants import constant
from unrolled_vamp.core.tensors import DOUBLES, real_dtype, to_double, to_precision

Module = TypeVar("Module", bound=nn.Module)


def twin(module: Module, **parts: Any) -> Module:
    """A shallow copy of ``module`` that shares its weights, with the given attributes replaced."""
    other = copy.copy(module)
    other._modules = dict(module._modules)
    for name, part in parts.items():
        setattr(other, name, part)
    return other


class FixedArray(nn.Module):
    """A real or complex constant, kept in both precisions so that no call pays for a cast.

    The array is detached, so no gradient reaches the original. Complex values are stored as pairs
    of real ones, because ``module.double()`` skips complex tensors and ``module.to(torch.float32)``
    drops their imaginary parts. Unless it is ``persistent``, the array is left out of checkpoints.
    """

    exact: Tensor
    rounded: Tensor

    def __init__(self, array: Tensor, persistent: bool = True) -> None:
        super().__init__()
        self.is_complex = array.is_complex()
        self.shape = tuple(array.shape)
        array = (
            to_double(array.detach()).resolve_conj().clone(memory_format=torch.contiguous_format)
        )
        stored = torch.view_as_real(array) if self.is_complex else array
        # A call with weights makes one of these, and torch.compile cannot trace nn.Buffer.
        self.register_buffer("exact", stored, persistent=persistent)
        self.register_buffer("rounded", stored.float(), persistent=False)

    @property
    def value(self) -> Tensor:
        """The array in double precision, unless the module has been cast to a lower one."""
        return torch.view_as_complex(self.exact) if self.is_complex else self.exact

    def like(self, tensor: Tensor) -> Tensor:
        """The array, real or complex as it is, in the precision of ``tensor``."""
        stored = self.exact.double() if tensor.dtype in DOUBLES else self.rounded.float()
        return torch.view_as_complex(stored) if self.is_complex else stored

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self.rounded = self.exact.float()

    def extra_repr(self) -> str:
        return str(self.shape)


class Tunable(nn.Module):
    """A classical value times exp(θ), or plus θ, with θ = 0 at construction.

    ``unit`` is None for the first form, which keeps a value positive. Otherwise the value is
    ``initial + unit * θ``, so that one learning rate suits values of any size.

    >>> noise = Tunable(2e-5)
    >>> float(noise), noise.like(torch.zeros(1)).dtype
    (2e-05, torch.float32)
    """

    def __init__(self, initial: float | Tensor, unit: float | None = None) -> None:
        super().__init__()
        self.unit = unit
        # A Python float stays exact whatever the module is cast to.
        self.initial = FixedArray(initial) if isinstance(initial, Tensor) else initial
        theta = torch.zeros(())
        if isinstance(self.initial, FixedArray):
            theta = torch.zeros_like(self.initial.rounded)
        self.theta = nn.Parameter(theta, requires_grad=False)

    def number(self, like: Tensor) -> float | None:
        """The current value as a Python number, or None if it has to stay a tensor.

        It has to stay a tensor if it is an array, is on a GPU, needs a gradient, or is being
        traced.
        """
        theta, initial = self.theta, self.initial
        if (
            torch.compiler.is_compiling()
            or type(theta) is not nn.Parameter  # as under torch.func
            or (theta.requires_grad and torch.is_grad_enabled())
            or not theta.is_cpu
            or isinstance(initial, FixedArray)
        ):
            return None
        return _tuned_number(initial, self.unit, theta.item(), real_dtype(like))

    def like(self, tensor: Tensor) -> Tensor:
        """The current value in the precision of ``tensor``."""
        if (number := self.number(tensor)) is not None:
            return constant(number, tensor)
        theta = self.theta.to(real_dtype(tensor))
        initial = (
            self.initial.like(tensor) if isinstance(self.initial, FixedArray) else self.initial
        )
        if isinstance(initial, Tensor) and initial.is_complex():
            theta = torch.view_as_complex(theta)
        return _tuned(initial, self.unit, theta)

    @property
    def value(self) -> Tensor:
        """The current value in double precision."""
        return self.like(self.theta.double())

    def __float__(self) -> float:
        return float(self.value.detach())

    def extra_repr(self) -> str:
        return f"{float(self):.6g}" if self.theta.ndim == 0 else ""


def _tuned(initial: float | Tensor, unit: float | None, theta: Tensor) -> Tensor:
    return initial * theta.exp() if unit is None else initial + unit * theta


@functools.lru_cache(4096)
def _tuned_number(initial: float, unit: float | None, theta: float, dtype: torch.dtype) -> float:
    """The value as torch rounds it, so that results are the same with and without gradients."""
    return _tuned(initial, unit, torch.tensor(theta, dtype=dtype, device="cpu")).item()


class Offset(nn.Module):
    """A learned change to a matrix: ``unit * θ``, with θ = 0 at construction.

    ``unit`` is small beside the matrix's entries, because an optimizer moves all of them at once.
    """

    suits_one_matrix = True
    """Tells a network that these weights, once trained, are of no use under another matrix."""

    def __init__(self, shape: tuple[int, ...], is_complex: bool, unit: float) -> None:
        super().__init__()
        self.is_complex = is_complex
        # The unit is rounded, so that loading finds the same one from a matrix saved in float32.
        self.unit = float(f"{unit:.3g}")
        stored_shape = (*shape, 2) if is_complex else shape
        self.theta = nn.Parameter(torch.zeros(stored_shape), requires_grad=False)

    def like(self, tensor: Tensor) -> Tensor:
        """The current change in the precision of ``tensor``."""
        change = self.unit * to_precision(self.theta, tensor)
        return torch.view_as_complex(change) if self.is_complex else change
