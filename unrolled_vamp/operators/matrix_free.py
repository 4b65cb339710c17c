"""Operators given by two functions, or by a SciPy or PyLops ``LinearOperator``."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from unrolled_vamp.core.entries import Map, apply_to_rows
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Groups
from unrolled_vamp.core.shapes import Shape, check_mask, check_shape
from unrolled_vamp.core.tensors import (
    TensorLike,
    full_precision,
    seeded,
    split_parts,
    to_complex,
    to_precision,
)
from unrolled_vamp.operators.adjoints import AutogradAdjoint, LinearMap, check_pair
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.iterative import IterativeOperator, confine


class MatrixFree(IterativeOperator):
    """The operator of a linear function ``forward``, from a batch (B, *shape) to one (B, ...).

    If no ``adjoint`` is given, autograd finds it, at about twice the cost. The constructor checks
    that the two functions are adjoint. Gradients pass through them, and reach their parameters if
    they are modules. A function cannot be saved. To save a network, build it without an operator
    and pass this one to each call.

    Args:
        support: a mask of the entries of x that may be other than 0.
        dtype: the dtype that the functions need, if they work in only one precision. Without an
            ``adjoint``, a real dtype also declares that x is real even if y is complex.
        device: where the functions run.
        groups: the entries that share a variance, such as ``WaveletBasis.subbands``.
        iterations: the most steps of a solve.
        tolerance: how far a solve's gradient must fall; by default, as far as the layer needs.
        batch: B, if the functions hold a different map for each of B signals.

    >>> sums = MatrixFree(lambda x: x.cumsum(-1), shape=3)
    >>> sums(torch.ones(3)), sums.adjoint(torch.ones(3))
    (tensor([1., 2., 3.]), tensor([3., 2., 1.]))
    """

    def __init__(
        self,
        forward: Map,
        adjoint: Map | None = None,
        shape: Shape | None = None,
        *,
        support: TensorLike | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str = "cpu",
        groups: Groups | None = None,
        iterations: int = 200,
        tolerance: float | None = None,
        batch: int | None = None,
    ) -> None:
        if shape is None:
            raise InputError("MatrixFree needs the shape of x: MatrixFree(forward, shape=(H, W)).")
        shape = check_shape("shape", shape)
        inside = None if support is None else _check_support(support, shape).to(device)
        x = torch.randn(batch or 2, *shape, generator=seeded(0, "adjoint"), dtype=dtype).to(device)
        with full_precision(x):
            if adjoint is None:
                adjoint = AutogradAdjoint(forward, x, may_be_complex=dtype is None)
            y, back = check_pair(forward, adjoint, x)
        super().__init__(shape, tuple(y.shape[1:]), iterations, tolerance, groups, inside)
        self.forward_map, self.adjoint_map, self.dtype = forward, adjoint, dtype
        self.is_complex = y.is_complex()
        self.real_signals = y.is_complex() and not back.is_complex()
        self.batch_shape = () if batch is None else (batch,)
        self.probes = self.probes.to(device)
        self.calibrate()
        with torch.enable_grad():  # A function may close over a tensor that is being learned.
            self._is_learned = forward(x).requires_grad

    @property
    def has_gradient(self) -> bool:
        return self._is_learned or any(weight.requires_grad for weight in self.parameters())

    @classmethod
    def wrap(cls, operator: Any, shape: Shape | None = None, **options: Any) -> Self:
        """The matrix-free form of a SciPy or PyLops ``LinearOperator``, or of one of ours.

        ``shape`` is the shape of x, for an operator that knows only its length.
        """
        if isinstance(operator, Operator):
            options.setdefault("groups", operator.groups)
            options.setdefault("device", operator.device)
            options.setdefault("support", getattr(operator, "support", None))
            return cls(operator, operator.adjoint_product, operator.input_shape, **options)
        rows, columns = operator.shape
        signal = check_shape("shape", shape or getattr(operator, "dims", columns))
        if np.prod(signal) != columns:
            raise InputError(f"shape {signal} does not hold the operator's {columns} columns.")
        measured = tuple(getattr(operator, "dimsd", (rows,)))
        forth = partial(_apply_numpy, operator.matvec, measured)
        back = partial(_apply_numpy, operator.rmatvec, signal)
        is_complex = np.issubdtype(operator.dtype, np.complexfloating)
        return cls(
            lambda x: LinearMap.apply(x, forth, back),
            lambda y: LinearMap.apply(y, back, forth),
            signal,
            dtype=torch.complex128 if is_complex else torch.float64,
            **options,
        )

    def product(self, x: Tensor) -> Tensor:
        is_complex = self.is_complex and not self.real_signals
        x = confine(self, x)
        return self._call(self.forward_map, x, is_complex, self.input_shape, self.output_shape)

    def adjoint_product(self, y: Tensor) -> Tensor:
        x = self._call(self.adjoint_map, y, self.is_complex, self.output_shape, self.input_shape)
        return confine(self, x)

    def _call(
        self,
        function: Map,
        values: Tensor,
        takes_complex: bool,
        shape: tuple[int, ...],
        result_shape: tuple[int, ...],
    ) -> Tensor:
        """Call a user's function with one batch axis, in the dtype that it needs."""
        if values.is_complex() and not takes_complex:
            real, imaginary = self._call(function, split_parts(values), False, shape, result_shape)
            return real + 1j * imaginary
        given = (
            values if self.dtype is None else to_precision(values, torch.empty(0, dtype=self.dtype))
        )
        given = (to_complex(given) if takes_complex else given).reshape(-1, *shape)
        chunks = given.split(self.batch_shape[0]) if self.batch_shape else [given]
        if len(given) == 0:  # Many functions fail on an empty batch, so they get zeros instead.
            chunks = [given.new_zeros(*(self.batch_shape or (1,)), *shape)]
        with full_precision(given):
            result = torch.cat([function(chunk) for chunk in chunks])[: len(given)]
        return to_precision(result, values).reshape(*values.shape[: -len(shape)], *result_shape)


def _apply_numpy(function: Callable, result_shape: tuple[int, ...], batch: Tensor) -> Tensor:
    """Apply a function of one flat NumPy vector to each signal of a batch."""
    return apply_to_rows(function, batch.flatten(1)).to(batch).reshape(-1, *result_shape)


def _check_support(support: TensorLike, shape: tuple[int, ...]) -> Tensor:
    inside = check_mask(support) > 0
    if inside.shape != shape:
        raise InputError(f"support must have the shape of x, {shape}, not {tuple(inside.shape)}.")
    return inside
