"""Operators whose singular value decomposition is at hand, so that the LMMSE solve is exact."""

import torch
from torch import Tensor

from unrolled_vamp.core.messages import Correction, Message
from unrolled_vamp.core.tensors import spare
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.operators.base import Operator


def wiener_filter(
    singular_values: Tensor, variance: Tensor, noise_variance: Tensor, columns: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The gains d = s t / (s² t + σ²), the divergence α and 1 − α = Σ d s / N.

    The R modes lie along the last axis. The other N − R have s = 0.
    """
    ratio = noise_variance / variance
    squares = singular_values.square()
    inverse = (squares + ratio).reciprocal_()
    complement = _weighted_sum(inverse, squares / columns)
    unseen = columns - singular_values.shape[-1]
    if 4 * unseen >= columns:  # α is then too large to be lost in a subtraction.
        divergence = 1 - complement
    else:
        divergence = (unseen + _weighted_sum(inverse, ratio)) / columns
    return torch.mul(inverse, singular_values, out=spare(inverse)), divergence, complement


def _weighted_sum(terms: Tensor, weights: Tensor) -> Tensor:
    """Σ over the last axis, with no temporary where the weights are per signal or per mode."""
    if weights.shape[-1] == 1:
        return weights * terms.sum(-1, keepdim=True)
    if weights.ndim == 1 and not torch.compiler.is_compiling():  # A product cannot be fused.
        return terms @ weights.unsqueeze(-1)
    return (terms * weights).sum(-1, keepdim=True)


class SpectralOperator(Operator):
    """A = U diag(s) Vᴴ, given by R singular values and the actions of U and V.

    Subclasses define :meth:`analyze`, :meth:`synthesize`, and, unless U = I, :meth:`rotate` and
    :meth:`unrotate`. Coefficients are shaped (*batch, R).
    """

    def __init__(
        self, singular_values: Tensor, input_shape: tuple[int, ...], output_shape: tuple[int, ...]
    ) -> None:
        super().__init__(input_shape, output_shape)
        self.singular_values = FixedArray(singular_values)

    def analyze(self, x: Tensor) -> Tensor:
        """Vᴴ x."""
        raise NotImplementedError

    def synthesize(self, coefficients: Tensor) -> Tensor:
        """V c."""
        raise NotImplementedError

    def rotate(self, y: Tensor) -> Tensor:
        """Uᴴ y."""
        return y

    def unrotate(self, coefficients: Tensor) -> Tensor:
        """U c."""
        return coefficients

    def product(self, x: Tensor) -> Tensor:
        return self.unrotate(self.singular_values.like(x) * self.analyze(x))

    def adjoint_product(self, y: Tensor) -> Tensor:
        return self.synthesize(self.singular_values.like(y) * self.rotate(y))

    def energy(self, like: Tensor) -> Tensor:
        return self.singular_values.like(like).square().sum(-1, keepdim=True)

    def prepare(self, y: Tensor) -> Tensor:
        return self.rotate(y)

    def solve(self, message: Message, prepared: Tensor, noise_variance: Tensor) -> Correction:
        """The step V (d · (Uᴴy − s · Vᴴr)). The noise variance may differ by mode: (*batch, R)."""
        s = self.singular_values.like(noise_variance)
        variance = message.variance.flatten(-len(self.input_shape))
        gains, divergence, complement = wiener_filter(s, variance, noise_variance, self.columns)
        residual = torch.addcmul(prepared, s, self.analyze(message.value), value=-1)
        step = self.synthesize(torch.mul(residual, gains, out=spare(residual, gains)))
        return Correction(step, self.per_signal(divergence), self.per_signal(complement))
