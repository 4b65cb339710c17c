"""A random matrix in the limit of large N, as an operator that the layers can use."""

import functools
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.operators.random.ensembles import Spectrum
from unrolled_vamp.operators.spectral import Residual, SpectralOperator, wiener_filter
from unrolled_vamp.theory.evolution.rotation import Axes, Rotation, Space
from unrolled_vamp.theory.evolution.signals import Signals, affordable

_NOMINAL_COLUMNS = 10**12


class StandIn(SpectralOperator):
    """U diag(s) Vᴴ on the particles of ``signals``, with V a :class:`Rotation` of ``axes`` axes.

    With a likelihood (``rotates``) U is one too, onto particles for the entries of A x. Without,
    only y's second moments matter, so y stays among the modes.
    """

    is_stand_in = isotropic = True

    def __init__(self, signals: Signals, spectrum: Spectrum, axes: int, rotates: bool) -> None:
        x, self.ratio = signals.x, spectrum.ratio
        values, weights = (field.to(x.device) for field in spectrum[:2])
        values, weights, null = values[values > 0], weights[values > 0], weights[values == 0].sum()
        self.seen, self.count, outputs = (
            float(weights.sum()),
            axes,
            max(2**10, affordable(axes) // x.shape[1]),
        )
        # The last node is the null space of V, and that of U.
        values = torch.cat([values, values.new_zeros(1)]).repeat(axes)
        right = torch.cat([weights, null[None]]).repeat(axes)
        left = torch.cat([weights, (self.ratio - weights.sum()).relu()[None]]).repeat(axes)
        super().__init__(values, tuple(x.shape[2:]), (outputs if rotates else len(values),))
        self.groups, self.is_complex = signals.groups, x.is_complex()
        self.right_weights, self.left_weights = right, left / self.ratio
        self.axes = Axes(axes, len(values) // axes, x.device)
        modes = x.new_empty(1, x.shape[1], len(values))
        self.right = Rotation(signals.space, Space(modes, right), self.axes, signals.gaussian)
        self.left = None
        if rotates:
            particles = Space(x.new_empty(1, x.shape[1], outputs), 1 / outputs)
            draw = functools.partial(_even_gaussian, outputs, x)
            self.left = Rotation(particles, Space(modes, self.left_weights), self.axes, draw)

    @property
    def columns(self) -> int:
        return _NOMINAL_COLUMNS

    @property
    def rows(self) -> int:
        return round(self.ratio * _NOMINAL_COLUMNS)

    @property
    def rank(self) -> int:
        return round(self.seen * _NOMINAL_COLUMNS)

    def forget(self) -> None:
        """Lose all memory of the layers so far. The axes of the signal and the noise stay."""
        for rotation in filter(None, (self.right, self.left)):
            rotation.forget()
        self.axes.restart(2)

    def analyze(self, x: Tensor) -> Tensor:
        return self.right.forward(x)

    def synthesize(self, coefficients: Tensor) -> Tensor:
        return self.right.backward(coefficients)

    def rotate(self, y: Tensor) -> Tensor:
        return y if self.left is None else self.left.forward(y)

    def unrotate(self, coefficients: Tensor) -> Tensor:
        return coefficients if self.left is None else self.left.backward(coefficients)

    def _mean(self, field: Tensor) -> Tensor:
        return (field * self.right_weights).sum(-1, keepdim=True) / self.count

    def energy(self, like: Tensor) -> Tensor:
        return self._mean(self.singular_values.value.square()) * self.columns

    def sum_measurements(self, field: Tensor) -> Tensor:
        weights = self.left_weights if self.left is None else 1 / field.shape[-1]
        return (field * weights).sum(-1, keepdim=True) * self.rows

    def filter(self, s: Tensor, variance: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        each = wiener_filter(s[:, None], variance[..., None], noise[..., None], columns=1)
        gains, divergence, complement = (part.squeeze(-1) for part in each)
        return gains, self._mean(divergence), self._mean(complement)

    def unreachable(self, problem: Problem) -> Any:
        return None  # It is the last node.

    def fit_noise(self, message: Message, problem: Problem, unreachable: Tensor | None) -> Problem:
        noise, residual = problem.noise_variance, self.residual(message.value, problem.prepared)
        share = noise / (
            self.singular_values.value.square() * self.signal_mean(message.variance) + noise
        )
        misfit, freedom = map(self.sum_measurements, (abs2(share * residual), share / self.count))
        return problem._replace(noise_variance=misfit / freedom, prepared=Residual(residual))


def _even_gaussian(count: int, like: Tensor, index: int) -> Tensor:
    """The ``index``-th of a set of standard normal vectors that cover their space evenly."""
    if like.is_complex():
        parts = (_sobol_normal(count, 2 * index + part) for part in (0, 1))
        return torch.complex(*parts).to(like.device)
    return _sobol_normal(count, index).to(like.device)


@functools.lru_cache(8)
def _sobol_normal(count: int, dimension: int) -> Tensor:
    with torch.inference_mode(False):
        sobol = torch.quasirandom.SobolEngine(dimension + 1, scramble=True, seed=dimension)
        return torch.special.ndtri(sobol.draw(count, dtype=torch.float64)[:, -1] + 2.0**-31)
