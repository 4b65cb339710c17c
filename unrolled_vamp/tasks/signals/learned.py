"""A prior that was learned from signals, and serves any matrix and noise level."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_count, check_vector
from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Estimate, Message, Posterior
from unrolled_vamp.core.registry import register
from unrolled_vamp.denoisers.vector_mixture import VectorMixture
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.starts import SignalModel, Start
from unrolled_vamp.operators.base import Operator, Problem
from unrolled_vamp.operators.matrices.dense import Dense
from unrolled_vamp.operators.matrices.real_dense import RealDense
from unrolled_vamp.operators.transforms.fourier import MaskedFourier
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.tasks.signals.levels import gain_of_white_signals
from unrolled_vamp.tasks.signals.neural import NeuralDenoiser
from unrolled_vamp.tasks.signals.starts import ExactStart, GaussianStart, limit_start


@register
class LearnedPrior(SignalModel):
    """A ``model`` of whole signals of this ``length``, as a denoiser: what `learn_prior` returns.

    ``VAMP(A, prior, noise_variance)`` takes its start, its damping and its depth from it.
    ``levels`` holds the least, the median and the greatest mean square of an example. A signal far
    beyond them is taken to be c x, with x like the examples, and is denoised as c g(r/c, t/c²).
    Without ``levels`` no signal is rescaled. A :class:`VectorMixture` knows its own length.

    >>> from unrolled_vamp import VAMP, BernoulliGaussian, IIDGaussian
    >>> prior = LearnedPrior(BernoulliGaussian(0.1), length=200, levels=(0.05, 0.1, 0.2))
    >>> net, x = VAMP(IIDGaussian(100, 200), prior, 0.0), 1e3 * prior.model.sample(200, 0)
    >>> bool((net(net.operator(x)) - x).norm() < 1e-3 * x.norm())
    True
    """

    tied = is_posterior_mean = True

    def __init__(
        self, model: Denoiser, length: int | None = None, levels: Sequence[float] | None = None
    ) -> None:
        super().__init__()
        self.model = model
        self.length = check_count("length", length or getattr(model, "length", None))
        self.levels = (
            None if levels is None else tuple(check_vector("levels", levels, low=0).tolist())
        )
        self.is_complex, self.separable = model.is_complex, model.separable
        self.is_exact = isinstance(model, VectorMixture)
        self.has_start = isinstance(model, VectorMixture | NeuralDenoiser)
        # These were chosen by experiment. Undamped, VAMP fails on a few signals in a thousand.
        self.depth, self.damping = 16 if self.has_start else 40, 0.8

    @property
    def takes_entry_variances(self) -> bool:
        return self.model.takes_entry_variances

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if shape != (self.length,):
            raise InputError(
                f"This prior was learned on signals of length {self.length}, but the matrix takes "
                f"{' × '.join(map(str, shape))} entries. Give it a matrix of {self.length} columns."
            )

    def adapt(self, operator: Operator) -> Operator:
        if self.is_complex or operator.real_signals or not operator.is_complex:
            return operator
        if isinstance(operator, MaskedFourier):
            return MaskedFourier(operator.mask.value, real=True)
        if isinstance(operator, Dense):
            return RealDense(operator.matrix())
        raise InputError("This prior was learned on real signals, but the operator's are complex.")

    def side(self, problem: Problem) -> Tensor | None:
        """The ``gain`` of each signal over the examples: 1, unless it is far beyond them all."""
        # A mixture's start finds the gain itself, and the CNN does so in every layer.
        if self.has_start or self.levels is None:
            return None
        moments = self.moments() or (problem.power.new_zeros(()), torch.tensor(self.levels[1]))
        return gain_of_white_signals(self.levels, moments, problem)

    def start(self, operator: Operator) -> Start:
        if operator.batch_shape:
            raise InputError(
                "This prior takes one matrix for all signals. Call it once per matrix."
            )
        self.check_shape(operator.input_shape)
        if isinstance(self.model, VectorMixture):
            return ExactStart(self.model, operator, self.levels)
        assert isinstance(self.model, NeuralDenoiser)
        return GaussianStart(self.model.gaussian, operator)

    def limit_start(
        self, problem: Problem, x: Tensor, gaussian: Tensor, noise_variance: float
    ) -> State:
        assert isinstance(self.model, NeuralDenoiser)
        return limit_start(self.model.gaussian, problem, x, gaussian, noise_variance)

    def moments(self) -> tuple[Tensor, Tensor] | None:
        return self.model.moments()

    def sample(self, count: int, generator: torch.Generator | int | None = None) -> Tensor:
        """Draw signals like the examples, shaped (count, N), from a CPU generator or a seed."""
        model: Any = self.model
        return model.sample((count, self.length) if isinstance(model, Prior) else count, generator)

    def kinks(self, variance: Tensor) -> Tensor:
        return self.model.kinks(variance)

    def turning_regions(self, variance: Tensor) -> tuple[Tensor, Tensor]:
        return self.model.turning_regions(variance)

    def forward(self, message: Message, gain: Tensor | float = 1.0) -> Estimate:
        """g(r, t), for signals that are ``gain`` times as large as the examples."""
        value, divergence = self.model(_divided(message, gain))
        return Estimate(gain * value, divergence)

    def posterior(self, message: Message, gain: Tensor | float = 1.0) -> Posterior:
        mean, variance = self.model.posterior(_divided(message, gain))
        return Posterior(gain * mean, gain**2 * variance)


def _divided(message: Message, gain: Tensor | float) -> Message:
    return Message(message.value / gain, message.variance / gain**2, message.groups)
