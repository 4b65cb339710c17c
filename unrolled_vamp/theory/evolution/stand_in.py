"""A random matrix in the limit of large N, as an operator that the layers can use."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.operators.random.ensembles import Spectrum
from unrolled_vamp.operators.spectral import Residual, SpectralOperator, wiener_filter
from unrolled_vamp.theory.evolution.rotation import Rotation, Space
from unrolled_vamp.theory.evolution.signals import Signals, affordable_particles, sobol_normals

_NOMINAL_COLUMNS = 10**12  # The N that it reports: so large that every term in 1/N vanishes.


class StandIn(SpectralOperator):
    """A = U diag(s) Vᴴ, acting on the particles of ``signals``. V is a :class:`Rotation`.

    A vector of modes has one coordinate for each singular value on each of several axes. The
    iterator ``self.axes`` hands out the unused axes, each as a mask of its coordinates.

    Args:
        signals: the particles that represent x.
        spectrum: the singular values, as quadrature nodes with weights.
        axes: the most independent directions that a run can show to the matrix.
        rotates: whether U is a rotation too, onto particles for the entries of A x. A likelihood
            needs that. Under additive noise only y's second moments matter, so U is the identity.
    """

    is_stand_in = isotropic = True

    def __init__(self, signals: Signals, spectrum: Spectrum, axes: int, rotates: bool) -> None:
        x, self.ratio = signals.x, spectrum.ratio
        values, weights = (field.to(x.device) for field in spectrum[:2])
        values, weights, null = values[values > 0], weights[values > 0], weights[values == 0].sum()
        self.rank_ratio, self.count = float(weights.sum()), axes
        outputs = max(2**10, affordable_particles(axes) // x.shape[1])
        # One more node, with s = 0, stands for the null spaces of A and of Aᴴ.
        values = torch.cat([values, values.new_zeros(1)]).repeat(axes)
        right = torch.cat([weights, null[None]]).repeat(axes)
        left = torch.cat([weights, (self.ratio - weights.sum()).relu()[None]]).repeat(axes)
        super().__init__(values, tuple(x.shape[2:]), (outputs if rotates else len(values),))
        self.rows, self.columns = round(self.ratio * _NOMINAL_COLUMNS), _NOMINAL_COLUMNS
        self.groups, self.is_complex = signals.groups, x.is_complex()
        self.right_weights, self.left_weights = right, left / self.ratio
        self.axis_of_mode = torch.arange(axes, device=x.device).repeat_interleave(
            len(values) // axes
        )
        self.axes = map(self.axis_of_mode.eq, itertools.count())
        modes = x.new_empty(1, x.shape[1], len(values))
        self.right = Rotation(signals.space, Space(modes, right), signals.gaussian)
        self.left = None
        if rotates:
            particles = Space(x.new_empty(1, x.shape[1], outputs), 1 / outputs)
            draw = functools.partial(_quasi_gaussian, outputs, x)
            self.left = Rotation(particles, Space(modes, self.left_weights), draw)

    @property
    def rank(self) -> int:
        return round(self.rank_ratio * _NOMINAL_COLUMNS)

    def forget(self) -> None:
        """Redraw the matrix, except for its first two axes: those of the signal and the noise."""
        for rotation in filter(None, (self.right, self.left)):
            rotation.forget()
        self.axes = map(self.axis_of_mode.eq, itertools.count(2))

    def analyze(self, x: Tensor) -> Tensor:
        return self.right.forward(x, self.axes)

    def synthesize(self, coefficients: Tensor) -> Tensor:
        return self.right.backward(coefficients)

    def rotate(self, y: Tensor) -> Tensor:
        return y if self.left is None else self.left.forward(y, self.axes)

    def unrotate(self, coefficients: Tensor) -> Tensor:
        return coefficients if self.left is None else self.left.backward(coefficients)

    def spectral_mean(self, field: Tensor) -> Tensor:
        """The mean over the spectrum of a function of s, which is the same on every axis."""
        return (field * self.right_weights).sum(-1, keepdim=True) / self.count

    def energy(self, like: Tensor) -> Tensor:
        return self.spectral_mean(self.singular_values.value.square()) * self.columns

    def signal_mean(self, field: Tensor) -> Tensor:
        """The mean over each signal's particles, which spans its draws and uses their weights."""
        return self.groups.mean(field).flatten(-len(self.input_shape))

    def sum_measurements(self, field: Tensor) -> Tensor:
        weights = self.left_weights if self.left is None else 1 / field.shape[-1]
        return (field * weights).sum(-1, keepdim=True) * self.rows

    def filter(self, s: Tensor, variance: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        each = wiener_filter(s[:, None], variance[..., None], noise[..., None], columns=1)
        gains, divergence, complement = (part.squeeze(-1) for part in each)
        return gains, self.spectral_mean(divergence), self.spectral_mean(complement)

    def unreachable(self, problem: Problem) -> Any:
        return None  # The part of y outside the range of A is in the node with s = 0.

    def fit_noise(self, message: Message, problem: Problem, unreachable: Tensor | None) -> Problem:
        """The base class's update of σ², with its sums over modes as weighted sums."""
        noise, residual = problem.noise_variance, self.residual(message.value, problem.prepared)
        share = noise / (
            self.singular_values.value.square() * self.signal_mean(message.variance) + noise
        )
        misfit, freedom = map(self.sum_measurements, (abs2(share * residual), share / self.count))
        return problem._replace(noise_variance=misfit / freedom, prepared=Residual(residual))


def _quasi_gaussian(count: int, like: Tensor, index: int) -> Tensor:
    """The ``index``-th of a set of quasi-random normal vectors, real or complex as ``like`` is."""
    if not like.is_complex():
        return _sobol_coordinate(count, index).to(like.device)
    return torch.complex(*(_sobol_coordinate(count, 2 * index + k) for k in (0, 1))).to(like.device)


@functools.lru_cache(8)
@torch.inference_mode(False)  # A cached tensor must also serve a later run that needs gradients.
def _sobol_coordinate(count: int, dimension: int) -> Tensor:
    return sobol_normals(count, dimension + 1, seed=dimension, first=dimension)[0]
