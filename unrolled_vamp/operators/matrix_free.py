"""Operators given by two functions, or by a SciPy or PyLops ``LinearOperator``."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Groups
from unrolled_vamp.core.shapes import Shape, check_shape
from unrolled_vamp.core.tensors import as_tensor, seeded, to_complex, to_precision
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.iterative import IterativeOperator

Map = Callable[[Tensor], Tensor]


class MatrixFree(IterativeOperator):
    """A given by ``forward``, from (B, *shape) to (B, ...), and its ``adjoint``.

    Both are checked against each other at once. Gradients pass through them, and reach their
    parameters if they are modules. A function cannot be saved, so give this operator to each call
    of a network that will be.

    Args:
        dtype: what the functions take, if they take only one precision.
        device: where they run.
        groups: the entries that share a variance, such as ``WaveletBasis.subbands``.
        iterations, tolerance: when each solve ends.
        batch: B, if the functions hold a different map for each of B signals.

    >>> sums = MatrixFree(lambda x: x.cumsum(-1), lambda y: y.flip(-1).cumsum(-1).flip(-1), 3)
    >>> sums(torch.ones(3))
    tensor([1., 2., 3.])
    """

    def __init__(
        self,
        forward: Map,
        adjoint: Map,
        shape: Shape,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str = "cpu",
        groups: Groups | None = None,
        iterations: int = 200,
        tolerance: float = 1e-5,
        batch: int | None = None,
    ) -> None:
        shape = check_shape("shape", shape)
        x = torch.randn(batch or 2, *shape, generator=seeded(0, "adjoint"), dtype=dtype)
        y, back = _check_pair(forward, adjoint, x.to(device))
        super().__init__(shape, tuple(y.shape[1:]), iterations, tolerance, groups)
        self.forward_map, self.adjoint_map, self.dtype = forward, adjoint, dtype
        self.is_complex = y.is_complex()
        self.real_signals = y.is_complex() and not back.is_complex()
        self.batch_shape = () if batch is None else (batch,)
        self.probes = self.probes.to(device)
        self.calibrate()

    @classmethod
    def wrap(cls, operator: Any, shape: Shape | None = None, **options: Any) -> Self:
        """The matrix-free form of a SciPy or PyLops ``LinearOperator``, or of one of ours.

        ``shape`` is the signal's, where the operator knows only its length.
        """
        if isinstance(operator, Operator):
            options.setdefault("groups", operator.groups)
            options.setdefault("device", operator.device)
            return cls(operator, operator.adjoint_product, operator.input_shape, **options)
        rows, columns = operator.shape
        signal = check_shape("shape", shape or getattr(operator, "dims", columns))
        if np.prod(signal) != columns:
            raise InputError(f"shape {signal} does not hold the operator's {columns} columns.")
        measured = tuple(getattr(operator, "dimsd", (rows,)))
        forth, back = (operator.matvec, measured), (operator.rmatvec, signal)
        is_complex = np.issubdtype(operator.dtype, np.complexfloating)
        return cls(
            lambda x: _NumPyMap.apply(x, forth, back),
            lambda y: _NumPyMap.apply(y, back, forth),
            signal,
            dtype=torch.complex128 if is_complex else torch.float64,
            **options,
        )

    def product(self, x: Tensor) -> Tensor:
        is_complex = self.is_complex and not self.real_signals
        return self._call(self.forward_map, x, is_complex, self.input_shape, self.output_shape)

    def adjoint_product(self, y: Tensor) -> Tensor:
        return self._call(self.adjoint_map, y, self.is_complex, self.output_shape, self.input_shape)

    def _call(
        self,
        function: Map,
        values: Tensor,
        takes_complex: bool,
        shape: tuple[int, ...],
        result_shape: tuple[int, ...],
    ) -> Tensor:
        if values.is_complex() and not takes_complex:
            parts = torch.stack([values.real, values.imag])
            real, imaginary = self._call(function, parts, False, shape, result_shape)
            return real + 1j * imaginary
        given = (
            values if self.dtype is None else to_precision(values, torch.empty(0, dtype=self.dtype))
        )
        given = (to_complex(given) if takes_complex else given).reshape(-1, *shape)
        chunks = given.split(self.batch_shape[0]) if self.batch_shape else [given]
        result = torch.cat([function(chunk) for chunk in chunks])
        return to_precision(result, values).reshape(*values.shape[: -len(shape)], *result_shape)


class _NumPyMap(torch.autograd.Function):
    """A linear map on flat NumPy vectors. Its gradient is its adjoint."""

    @staticmethod
    def forward(context: Any, values: Tensor, there: Any, back: Any) -> Tensor:
        context.maps = back, there
        function, shape = there
        results = [function(row) for row in values.flatten(1).numpy(force=True).copy()]
        return as_tensor(np.array(results)).to(values).reshape(-1, *shape)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _NumPyMap.apply(gradients[0], *context.maps), None, None


@torch.no_grad()
def _check_pair(forward: Map, adjoint: Map, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return A x and Aᴴ A x, having seen that ⟨A x, y⟩ = ⟨x, Aᴴ y⟩ for each signal."""
    y = _try("forward", forward, x)
    back = _try("adjoint", adjoint, y)
    if back.shape != x.shape:
        raise InputError(
            f"adjoint must return the shape {tuple(x.shape)}, not {tuple(back.shape)}."
        )
    if back.is_complex() and not x.is_complex():
        return _check_pair(forward, adjoint, to_complex(x) + 1j * x.roll(1, -1))
    # y = A x shows a wrong factor best, and a random y an adjoint that is wrong off A's range.
    noise = torch.randn(y.shape, generator=seeded(1, "adjoint"), dtype=y.dtype).to(y.device)
    for target, returned in ((y, back), (noise, _try("adjoint", adjoint, noise))):
        terms = (y.conj() * target).real.flatten(1).double()
        left, right = terms.sum(1), (x.conj() * returned).real.flatten(1).double().sum(1)
        wrong = ~((left - right).abs() <= 0.01 * (terms.norm(dim=1) + 0.1 * left.abs()))
        if wrong.any():
            raise InputError(
                f"adjoint is not the adjoint of forward: for some x, ⟨A x, y⟩ = "
                f"{left[wrong][0]:.6g} but ⟨x, Aᴴ y⟩ = {right[wrong][0]:.6g}. Look for an inverse "
                'in place of the transpose, an FFT without norm="ortho", or an unflipped kernel.'
            )
    return y, back


def _try(name: str, function: Map, values: Tensor) -> Tensor:
    needs = f"{name} must take a {values.dtype} batch of shape {tuple(values.shape)}"
    try:
        result = function(values)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise InputError(
            f"{needs}, but it failed: {error}. If it needs another precision, pass dtype."
        ) from error
    if not isinstance(result, Tensor) or result.ndim < 2 or len(result) != len(values):
        raise InputError(f"{needs} and return a tensor with the same first axis.")
    return result
