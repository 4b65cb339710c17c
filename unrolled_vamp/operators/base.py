"""What a network asks of an operator, and one batch of measurements as its layers see it."""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Correction, Groups, Message
from unrolled_vamp.core.tensors import TensorLike, abs2, as_tensor


class Operator(nn.Module):
    """A linear map A from signals of ``input_shape`` to measurements of ``output_shape``.

    ``operator(x)`` and ``operator.adjoint(y)`` take arrays with any leading batch axes. Subclasses
    define :meth:`product`, :meth:`adjoint_product`, :meth:`energy` and :meth:`solve`.
    """

    is_complex: bool = False
    """Whether its signals are complex even when y is real."""
    real_signals: bool = False
    """Whether its signals are real even when y is complex."""
    isotropic: bool = False
    """Whether its right singular vectors act as uniformly random ones, as state evolution needs."""
    batch_shape: tuple[int, ...] = ()
    """The leading axes, if it is a different map for each sample."""

    def __init__(self, input_shape: tuple[int, ...], output_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.input_shape = input_shape
        self.output_shape = output_shape
        self.groups = Groups(len(input_shape))

    @property
    def rows(self) -> int:
        """M, the number of measurements of one signal."""
        return math.prod(self.output_shape)

    @property
    def columns(self) -> int:
        """N, the number of entries of one signal."""
        return math.prod(self.input_shape)

    @property
    def device(self) -> torch.device:
        """Where its tensors are."""
        tensor = next(itertools.chain(self.buffers(), self.parameters()), None)
        return torch.device("cpu") if tensor is None else tensor.device

    def product(self, x: Tensor) -> Tensor:
        """A x, for a tensor of the right shape, in its precision."""
        raise NotImplementedError

    def adjoint_product(self, y: Tensor) -> Tensor:
        """Aᴴ y, for a tensor of the right shape, in its precision."""
        raise NotImplementedError

    def energy(self, like: Tensor) -> Tensor:
        """‖A‖_F² in the precision of ``like``, shaped (*batch_shape, 1)."""
        raise NotImplementedError

    def prepare(self, y: Tensor) -> Any:
        """Do the part of :meth:`solve` that all layers share, once per call."""
        return y

    def solve(self, message: Message, prepared: Any, noise_variance: Tensor) -> Correction:
        """The step from r to (AᴴA/σ² + I/t)⁻¹ (Aᴴy/σ² + r/t), with that map's divergence.

        ``noise_variance`` is positive and shaped (*batch, 1).
        """
        raise NotImplementedError

    def error_variance(self, message: Message, measurement: "Measurement") -> Tensor:
        """The variance of r − x that the residual shows: (‖y − A r‖² − M σ²) / ‖A‖_F²."""
        y = measurement.y
        residual = self.sum_measurements(abs2(y - self.product(message.value)))
        # Near the noise level the difference is mostly chance, and may be negative.
        excess = torch.maximum(residual - self.rows * measurement.noise_variance, 0.05 * residual)
        return self.per_signal(excess / self.energy(y))

    def forward(self, x: TensorLike) -> Tensor:
        """A x: (*batch, *input_shape) to (*batch, *output_shape)."""
        return self.product(_check_shape("x", x, self.input_shape, "columns"))

    def adjoint(self, y: TensorLike) -> Tensor:
        """Aᴴ y: (*batch, *output_shape) to (*batch, *input_shape)."""
        return self.adjoint_product(self.check_measurements(y))

    def check_measurements(self, y: TensorLike) -> Tensor:
        """y as a tensor, or an error that says how its shape disagrees with A's."""
        y = _check_shape("y", y, self.output_shape, "rows")
        batch = tuple(y.shape[: -len(self.output_shape)])
        own = self.batch_shape
        if len(own) > len(batch) or any(
            size not in (1, wanted) for size, wanted in zip(own[::-1], batch[::-1], strict=False)
        ):
            raise InputError(f"The matrices have batch shape {own}, but y has batch shape {batch}.")
        return y

    def per_signal(self, statistic: Tensor) -> Tensor:
        """Reshape (*batch, 1) so that it broadcasts against signals."""
        return statistic.reshape(*statistic.shape[:-1], *(1,) * len(self.input_shape))

    def sum_measurements(self, field: Tensor) -> Tensor:
        """Sum (*batch, *output_shape) to (*batch, 1)."""
        return field.flatten(-len(self.output_shape)).sum(-1, keepdim=True)

    def extra_repr(self) -> str:
        return f"{self.input_shape} -> {self.output_shape}"


def _check_shape(name: str, array: TensorLike, shape: tuple[int, ...], side: str) -> Tensor:
    tensor = as_tensor(array, name)
    if tuple(tensor.shape[-len(shape) :]) == shape:
        return tensor
    if len(shape) > 1 or tensor.ndim == 0:
        raise InputError(f"{name} has shape {tuple(tensor.shape)}, but it must end in {shape}.")
    transposed = tensor.ndim == 2 and len(tensor) == shape[0]
    raise InputError(
        f"{name} has {tensor.shape[-1]} entries per signal, but the matrix has {shape[0]} {side}."
        + (f" If each signal is a column, pass {name}.T." if transposed else "")
    )


class Measurement(NamedTuple):
    """One call's y = A x + w, with what its layers share.

    ``noise_variance`` is (*batch, 1) and never below y's rounding error. ``power`` is each signal's
    mean square as y suggests it, ‖y‖² / ‖A‖_F²: guards are relative to it.
    """

    operator: Operator
    y: Tensor
    prepared: Any
    noise_variance: Tensor
    power: Tensor
