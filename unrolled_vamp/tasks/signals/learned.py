"""A prior that was learned from signals, and serves any matrix and noise level."""

from collections.abc import Sequence

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_count, check_vector
from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Estimate, Message, Posterior
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.denoisers.vector_mixture import VectorMixture
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.starts import SignalModel, Start
from unrolled_vamp.operators.base import Operator, Problem
from unrolled_vamp.operators.matrices.dense import Dense
from unrolled_vamp.operators.matrices.real_dense import RealDense
from unrolled_vamp.operators.transforms.fourier import MaskedFourier
from unrolled_vamp.tasks.signals.neural import NeuralDenoiser
from unrolled_vamp.tasks.signals.starts import ExactStart, GaussianStart, limit_start


@register
class LearnedPrior(SignalModel):
    """What :func:`learn_prior` gives: a ``model`` of signals of this ``length``, as a denoiser.

    ``VAMP(A, prior, noise_variance)`` takes its start, its damping and its depth from it.
    ``levels`` holds the least, the median and the greatest mean square of an example. A signal far
    beyond them is taken for a louder or quieter one of the same kind. A
    :class:`VectorMixture` needs neither: it knows its length, and is then taken as it is.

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
        self.levels = levels and tuple(check_vector("levels", levels, low=0).tolist())
        self.is_complex, self.separable = model.is_complex, model.separable
        self.is_exact = isinstance(model, VectorMixture)
        self.has_start = isinstance(model, VectorMixture | NeuralDenoiser)
        # Undamped, VAMP fails on a few signals in a thousand.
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
        """How many times larger than the examples each signal is, where it is beyond them all."""
        if isinstance(self.model, NeuralDenoiser):  # It finds the level itself.
            return None
        if not self.levels:
            return torch.ones_like(problem.power)
        operator, (low, usual, high) = problem.operator, self.levels
        # Through the LMMSE stage, so that one strong mode of A does not speak for all.
        zeros = Message(problem.zeros(), problem.power.clamp_min(usual), operator.groups)
        step, _, complement = operator.solve(zeros, problem.prepared, problem.noise_variance)
        level = operator.groups.mean(abs2(step) / complement)
        chance = 1.5 + 12 / operator.rank**0.5
        is_beyond = (level * chance < low) | (level > chance * high)
        return torch.where(is_beyond, level / usual, 1.0).clamp_min(1e-12).sqrt().detach()

    def start(self, operator: Operator) -> Start:
        if operator.batch_shape:
            raise InputError(
                "This prior takes one matrix for all signals. Call it once per matrix."
            )
        self.check_shape(operator.input_shape)
        if isinstance(self.model, VectorMixture):
            return ExactStart(self.model, operator)
        assert isinstance(self.model, NeuralDenoiser)
        return GaussianStart(self.model.gaussian, operator)

    def limit_start(
        self, problem: Problem, x: Tensor, gaussian: Tensor, noise_variance: float
    ) -> State:
        assert isinstance(self.model, NeuralDenoiser)
        return limit_start(self.model.gaussian, problem, x, gaussian, noise_variance)

    def moments(self) -> tuple[Tensor, Tensor] | None:
        return self.model.moments()

    def kinks(self, variance: Tensor) -> Tensor:
        return self.model.kinks(variance)

    def turning_regions(self, variance: Tensor) -> tuple[Tensor, Tensor]:
        return self.model.turning_regions(variance)

    def forward(self, message: Message, gain: Tensor | None = None) -> Estimate:
        """g(r, t), for signals that are ``gain`` times as large as the examples."""
        if gain is None:
            return self.model(message)
        value, divergence = self.model(_divided(message, gain))
        return Estimate(gain.to(divergence) * value, divergence)

    def posterior(self, message: Message, gain: Tensor | None = None) -> Posterior:
        if gain is None:
            return self.model.posterior(message)
        mean, variance = self.model.posterior(_divided(message, gain))
        return Posterior(gain * mean, gain.square() * variance)


def _divided(message: Message, gain: Tensor) -> Message:
    gain = gain.to(message.variance)
    return Message(message.value / gain, message.variance / gain.square(), message.groups)


def levels_of(signals: Tensor) -> tuple[float, float, float]:
    """The least, the median and the greatest mean square of a signal."""
    squares = abs2(signals).mean(1)
    squares = squares[squares > 0]
    return float(squares.min()), float(squares.median()), float(squares.max())
