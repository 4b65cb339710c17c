"""Operators with a known singular value decomposition, for which the LMMSE solve is exact."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.constants import constant
from unrolled_vamp.core.messages import Correction, Message
from unrolled_vamp.core.tensors import abs2, matmul, reusable_buffer
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.operators.base import Operator, Problem
from unrolled_vamp.operators.random.ensembles import Spectrum


def wiener_filter(
    singular_values: Tensor, variance: Tensor, noise_variance: Tensor, columns: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The gains d = s t / (s² t + σ²), the divergence α and 1 − α = Σ d s / N.

    A mode is a pair of singular vectors. The R modes given lie along the last axis, and the other
    N − R have s = 0.
    """
    s, ratio = singular_values, noise_variance / variance
    spread, unseen, divergence = torch.addcmul(ratio, s, s), columns - s.shape[-1], None
    if 4 * unseen < columns:  # α may then be small enough to be lost in a subtraction.
        divergence = (unseen + (ratio / spread).sum(-1, True)) / columns
    gains = torch.div(s, spread, out=reusable_buffer(spread))
    # A matrix-vector product is faster in eager mode, but a compiler can fuse only the sum.
    if s.ndim == 1 and not torch.compiler.is_compiling():
        seen = matmul(gains, s).unsqueeze(-1)
    else:
        seen = (gains * s).sum(-1, True)
    complement = seen / constant(columns, seen)
    return gains, constant(1.0, seen) - complement if divergence is None else divergence, complement


class Residual(NamedTuple):
    """Uᴴ(y − A r). A solve at the same r accepts it in place of Uᴴy, which saves a product."""

    value: Tensor


class SpectralOperator(Operator, ABC):
    """A = U diag(s) Vᴴ, given by R singular values and the actions of U and V.

    Subclasses define :meth:`analyze`, :meth:`synthesize`, and, unless U = I, :meth:`rotate` and
    :meth:`unrotate`. Coefficients are shaped (*batch, R).
    """

    def __init__(
        self, singular_values: Tensor, input_shape: tuple[int, ...], output_shape: tuple[int, ...]
    ) -> None:
        super().__init__(input_shape, output_shape)
        self.singular_values = FixedArray(singular_values)

    @property
    def rank(self) -> int:
        return min(self.singular_values.shape[0], self.equations)

    @abstractmethod
    def analyze(self, x: Tensor) -> Tensor:
        """Vᴴ x."""

    @abstractmethod
    def synthesize(self, coefficients: Tensor) -> Tensor:
        """V c."""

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

    def solve(self, message: Message, prepared: Any, noise_variance: Tensor) -> Correction:
        """The step V (d · (Uᴴy − s · Vᴴr)). The noise variance may differ by mode: (*batch, R)."""
        s = self.singular_values.like(noise_variance)
        variance = message.variance.flatten(-len(self.input_shape))
        gains, divergence, complement = self.filter(s, variance, noise_variance)
        residual = self.residual(message.value, prepared, s)
        step = self.synthesize(torch.mul(residual, gains, out=reusable_buffer(residual, gains)))
        return Correction(step, self.per_signal(divergence), self.per_signal(complement))

    def filter(self, s: Tensor, variance: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """:func:`wiener_filter` for this operator. Override it to weigh the modes unequally."""
        return wiener_filter(s, variance, noise, self.columns)

    def residual(self, r: Tensor, prepared: Tensor | Residual, s: Tensor | None = None) -> Tensor:
        """Uᴴ(y − A r), shaped (*batch, R). Pass the singular values ``s`` to save a cast."""
        if isinstance(prepared, Residual):
            return prepared.value
        s = self.singular_values.like(r) if s is None else s
        return torch.addcmul(prepared, s, self.analyze(r), value=-1)

    def unreachable(self, problem: Problem) -> Tensor:
        if self.equations <= self.singular_values.shape[0]:
            return torch.zeros_like(problem.noise_variance)
        rest = self.sum_measurements(abs2(problem.y - self.unrotate(problem.prepared)))
        return rest * (self.equations / self.rows)

    def fit_noise(self, message: Message, problem: Problem, unreachable: Tensor | None) -> Problem:
        """The EM step for σ², in closed form.

        The LMMSE solve leaves the share σ²/(s² t + σ²) of each mode's residual unexplained.
        """
        noise, t = problem.noise_variance, message.variance.flatten(-len(self.input_shape))
        s = self.singular_values.like(noise)
        residual = self.residual(message.value, problem.prepared, s)
        share = noise / (s.square() * t + noise)
        misfit = (share.square() * abs2(residual)).sum(-1, keepdim=True)
        misfit = misfit if unreachable is None else misfit + unreachable
        noise = misfit / (share.sum(-1, keepdim=True) + (self.equations - len(s)))
        return problem._replace(noise_variance=noise, prepared=Residual(residual))

    def modes(self, like: Tensor) -> Tensor:
        return self.singular_values.like(like)

    def singular_spectrum(self) -> Spectrum:
        return Spectrum.of(self.singular_values.value, self.equations, self.columns)
