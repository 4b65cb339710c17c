"""Orthonormal bases, and the composition of an operator with one."""

from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_count
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Correction, Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.shapes import Shape, check_shape
from unrolled_vamp.core.tensors import real_dtype
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.convert import as_operator
from unrolled_vamp.operators.groups import Subbands
from unrolled_vamp.operators.transforms.fast import (
    dct,
    inverse_dct,
    wavelet_filters,
    wavelet_merge,
    wavelet_split,
)
from unrolled_vamp.operators.wrapper import Wrapper


class Basis(Operator):
    """An orthonormal Ψ: ``basis(c)`` is the signal and ``basis.adjoint(x)`` its coefficients."""

    def __init__(self, shape: Shape) -> None:
        shape = check_shape("shape", shape)
        super().__init__(shape, shape)
        self.shape = shape

    def energy(self, like: Tensor) -> Tensor:
        return torch.full((1,), self.columns, dtype=real_dtype(like), device=like.device)

    def prepare(self, y: Tensor) -> Tensor:
        return self.adjoint_product(y)

    def solve(self, message: Message, prepared: Tensor, noise_variance: Tensor) -> Correction:
        noise = self.per_signal(noise_variance)
        gain = message.variance / (message.variance + noise)
        return Correction(gain * (prepared - message.value), gain * noise / message.variance, gain)


@register
class DCTBasis(Basis):
    """The orthonormal DCT-II over the axes of ``shape``.

    >>> DCTBasis(4)(torch.tensor([2.0, 0.0, 0.0, 0.0]))
    tensor([1., 1., 1., 1.])
    """

    def product(self, x: Tensor) -> Tensor:
        return inverse_dct(x, len(self.shape))

    def adjoint_product(self, y: Tensor) -> Tensor:
        return dct(y, len(self.shape))


@register
class WaveletBasis(Basis):
    """Periodic orthonormal wavelets of any size, with the coarse band in the first corner.

    >>> WaveletBasis(4, "haar", levels=2).adjoint(torch.ones(4)).round()
    tensor([2., 0., 0., 0.])
    """

    def __init__(self, shape: Shape, wavelet: str = "db4", levels: int | None = None) -> None:
        super().__init__(shape)
        wavelet_filters(wavelet)  # Checks the name.
        most = (min(self.shape) - 1).bit_length()
        self.wavelet = wavelet
        self.levels = min(4, most) if levels is None else check_count("levels", levels, 0, most)
        self.subbands = Subbands(len(self.shape), self.levels)

    def _corner(self, level: int) -> tuple[Any, ...]:
        """The index of the coarse band that ``level`` levels leave."""
        return (..., *(slice(-(-length // 2**level)) for length in self.shape))

    def product(self, x: Tensor) -> Tensor:
        for level in reversed(range(self.levels)):
            corner, x = self._corner(level), x.clone()
            x[corner] = wavelet_merge(x[corner], len(self.shape), self.wavelet)
        return x

    def adjoint_product(self, y: Tensor) -> Tensor:
        for level in range(self.levels):
            corner, y = self._corner(level), y.clone()
            y[corner] = wavelet_split(y[corner], len(self.shape), self.wavelet)
        return y


@register
class InBasis(Wrapper):
    """y = A Ψ c: the unknowns are a signal's coefficients c in an orthonormal basis Ψ.

    The solve is that of A, and is exact if A's is. ``basis(c)`` turns an estimate into the signal.

    >>> operator = InBasis(torch.ones(1, 4), DCTBasis(4))
    >>> operator(torch.tensor([1.0, 5.0, 0.0, 0.0])).round()
    tensor([2.])
    """

    def __init__(self, operator: Any, basis: Basis) -> None:
        operator = as_operator(operator)
        if not isinstance(basis, Basis) or basis.shape != operator.input_shape:
            raise InputError(
                f"basis must be a DCTBasis or a WaveletBasis of the operator's signal shape, "
                f"{operator.input_shape}, not {basis!r}."
            )
        super().__init__(operator)
        self.basis = basis

    def product(self, x: Tensor) -> Tensor:
        return self.operator.product(self.basis.product(x))

    def adjoint_product(self, y: Tensor) -> Tensor:
        return self.basis.adjoint_product(self.operator.adjoint_product(y))

    def solve(self, message: Message, prepared: Any, noise_variance: Tensor) -> Correction:
        signal = Message(self.basis.product(message.value), message.variance, self.operator.groups)
        step, divergence, complement = self.operator.solve(signal, prepared, noise_variance)
        mean = self.groups.mean  # The basis mixes any groups that A has.
        return Correction(self.basis.adjoint_product(step), mean(divergence), mean(complement))
