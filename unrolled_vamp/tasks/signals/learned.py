"""A prior that was learned from signals, and serves any matrix and noise level."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_count, check_vector
from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import WHOLE_VECTOR, Estimate, Message, Posterior
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.shapes import Shape, check_shape
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.denoisers.vector_mixture import VectorMixture
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.starts import SignalModel, Start
from unrolled_vamp.operators.base import Operator, Problem
from unrolled_vamp.operators.matrices.dense import Dense
from unrolled_vamp.operators.matrices.real_dense import RealDense
from unrolled_vamp.operators.transforms.fourier import MaskedFourier
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.tasks.signals.fixed_point import limit_start
from unrolled_vamp.tasks.signals.levels import gain_by_energy, gain_of_white_signals
from unrolled_vamp.tasks.signals.neural import NeuralDenoiser
from unrolled_vamp.tasks.signals.own_module import StandardizedModule
from unrolled_vamp.tasks.signals.starts import ConditionalStart
from unrolled_vamp.tasks.signals.stationary import StationaryGaussian

# An operator is formed as a matrix if its signals have at most this many entries: the first number
# for vectors, and the second for other shapes. The same limits hold for a dense covariance.
MAX_LENGTH, _MAX_SHAPED = 8192, 2048
# For one Gaussian, an operator that changes from call to call is formed only up to this size.
_MAX_FORMED_EACH_CALL = 1024
# Shaped messages keep a factorization of each signal's matrix, with at most so many entries in all.
_MAX_FACTORIZED_ENTRIES = 2**26
_CENTRED = 0.01  # A mean is negligible below this share of the variance.
_TYPICAL_SIGNALS = 16  # So many draws show how loud an operator makes the examples.


def is_small(shape: tuple[int, ...]) -> bool:
    """Whether an N×N matrix is affordable for signals of this shape."""
    return math.prod(shape) <= (MAX_LENGTH if len(shape) == 1 else _MAX_SHAPED)


@register
class LearnedPrior(SignalModel):
    """A ``model`` of whole signals, as a denoiser: what `learn_prior` returns.

    ``VAMP(A, prior, noise_variance)`` takes its start, its damping and its depth from it. The model
    sees each signal as a flat vector of ``length`` entries, which a :class:`VectorMixture` knows
    itself. A may take signals of their own ``shape``, or such vectors. With ``channels``, the first
    axis of that shape holds channels.

    ``levels`` holds the least, the median and the greatest mean square of an example. A signal far
    beyond them is taken to be c x, with x like the examples, and is denoised as c g(r/c, t/c²).
    Without ``levels`` no signal is rescaled.

    If a recording's channels differ greatly in size, ``standardized`` is a second prior, for the
    channels divided by their ``scales``. That one fills the recording's gaps.

    >>> from unrolled_vamp import VAMP, BernoulliGaussian, IIDGaussian
    >>> prior = LearnedPrior(BernoulliGaussian(0.1), length=200, levels=(0.05, 0.1, 0.2))
    >>> net, x = VAMP(IIDGaussian(100, 200), prior, 0.0), 1e3 * prior.model.sample(200, 0)
    >>> bool((net(net.operator(x)) - x).norm() < 1e-3 * x.norm())
    True
    """

    tied = is_posterior_mean = True

    def __init__(
        self,
        model: Denoiser,
        length: int | None = None,
        levels: Sequence[float] | None = None,
        shape: Shape | None = None,
        channels: bool = False,
        standardized: "LearnedPrior | None" = None,
        scales: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        self.standardized, self.scales = standardized, scales
        self.model, self.channels = model, channels
        self.length = check_count("length", length or getattr(model, "length", None))
        self.shape = check_shape("shape", shape or self.length)
        if math.prod(self.shape) != self.length:
            raise InputError(f"The shape {self.shape} does not hold {self.length} entries.")
        self.levels = (
            None if levels is None else tuple(check_vector("levels", levels, low=0).tolist())
        )
        self.is_complex, self.separable = model.is_complex, model.separable
        self.is_exact = isinstance(model, VectorMixture | StationaryGaussian)
        self.has_start = self.is_exact or isinstance(model, NeuralDenoiser | StandardizedModule)
        if self.has_start and self.levels is not None:
            self.typical = FixedArray(self._gaussians.sample(_TYPICAL_SIGNALS, 0), persistent=False)
        # These were chosen by experiment. Undamped, VAMP fails on a few signals in a thousand.
        self.depth, self.damping = 16 if self.has_start else 40, 0.8

    @property
    def takes_entry_variances(self) -> bool:
        return self.model.takes_entry_variances

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if shape not in (self.shape, (self.length,)):
            own = f"shape {self.shape}" if len(self.shape) > 1 else f"length {self.length}"
            raise InputError(
                f"This prior was learned on signals of {own}, but the operator takes "
                f"{' × '.join(map(str, shape))} entries. Give it one of that {own.split()[0]}, or "
                f"a matrix of {self.length} columns."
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
        if self.levels is None or (self.has_start and problem.operator.is_stand_in):
            return None
        if self.has_start:
            gain = gain_by_energy(self.levels, self.typical.like(problem.y), problem)
            # The CNN scales its covariance up by itself, so a loud signal needs a gain only if the
            # examples have a mean to go with it.
            mean, variance = self._gaussians.moments()
            is_centred = (abs2(mean).mean() < _CENTRED * variance).to(gain.device)
            return gain.masked_fill(
                is_centred & (gain > 1) & isinstance(self.model, NeuralDenoiser), 1
            )
        mean, variance = self.moments() or (torch.zeros(()), torch.tensor(self.levels[1]))
        mean = mean.reshape(problem.operator.input_shape) if mean.ndim else mean
        return gain_of_white_signals(self.levels, (mean, variance), problem)

    def start(self, operator: Operator) -> Start:
        self.check_shape(operator.input_shape)
        gaussians = self._gaussians
        # Weights may differ from call to call, so they do not repay forming a large operator.
        is_fixed = not operator.batch_shape and operator.unweighted is operator
        is_cheap = max(operator.rows, self.length) <= _MAX_FORMED_EACH_CALL
        # Only conjugate gradients pass a gradient on to each signal's matrix.
        is_cheap &= not operator.has_gradient
        if isinstance(gaussians, StationaryGaussian):
            gaussians = gaussians.as_mixture() if is_cheap else gaussians
        is_formed = gaussians.count > 1 or is_cheap or (is_fixed and is_small(self.shape))
        is_formed &= isinstance(gaussians, VectorMixture)
        # Shaped messages carry a denoiser's corrections far into a gap, and its biases with them. A
        # user's module may have too many of those.
        entries = math.prod(operator.batch_shape) * operator.rows * self.length
        shapes_messages = (
            isinstance(self.model, NeuralDenoiser) and entries <= _MAX_FACTORIZED_ENTRIES
        )
        return ConditionalStart(
            gaussians,
            operator,
            self.is_exact,
            is_formed,
            shapes_messages,
            self.shape[0] if self.channels else 1,
        )

    def linear(self) -> "LearnedPrior":
        """The prior of its Gaussian alone, if it starts from one, and otherwise itself."""
        if self.is_exact or not self.has_start:
            return self
        return LearnedPrior(self._gaussians, self.length, self.levels, self.shape, self.channels)

    @property
    def _gaussians(self) -> Any:
        return self.model if self.is_exact else self.model.gaussian

    def limit_start(
        self, problem: Problem, x: Tensor, gaussian: Tensor, noise_variance: float
    ) -> State:
        return limit_start(self._gaussians, problem, x, gaussian, noise_variance)

    def moments(self) -> tuple[Tensor, Tensor] | None:
        return self.model.moments()

    def sample(self, count: int, generator: torch.Generator | int | None = None) -> Tensor:
        """Draw signals like the examples, shaped (count, *shape), from a CPU generator or seed."""
        model: Any = self.model
        size = (count, self.length) if isinstance(model, Prior) else count
        return model.sample(size, generator).unflatten(1, self.shape)

    def kinks(self, variance: Tensor) -> Tensor:
        return self.model.kinks(variance)

    def turning_regions(self, variance: Tensor) -> tuple[Tensor, Tensor]:
        return self.model.turning_regions(variance)

    def forward(self, message: Message, gain: Tensor | float = 1.0) -> Estimate:
        """g(r, t), for signals that are ``gain`` times as large as the examples."""
        value, divergence = self.model(self._for_model(message, gain))
        if not self.separable:
            divergence = _shaped_as(message, divergence)
        return Estimate(gain * value.reshape(message.value.shape), divergence)

    def posterior(self, message: Message, gain: Tensor | float = 1.0) -> Posterior:
        shape = message.value.shape
        mean, variance = self.model.posterior(self._for_model(message, gain))
        return Posterior(gain * mean.reshape(shape), gain**2 * variance.reshape(shape))

    def _for_model(self, message: Message, gain: Tensor | float) -> Message:
        """The message in the examples' units. A model of whole signals gets flat vectors."""
        r, t, groups = message.value / gain, message.variance / gain**2, message.groups
        if self.separable or (
            groups.axes == 1 and (t.shape[-1] == 1 or self.takes_entry_variances)
        ):
            return Message(r, t, groups)
        return Message(
            r.flatten(-groups.axes), t.flatten(-groups.axes).mean(-1, keepdim=True), WHOLE_VECTOR
        )


def _shaped_as(message: Message, statistic: Tensor) -> Tensor:
    """A statistic (*batch, 1) of flat vectors, with an axis for each of the signals' own."""
    return statistic.unflatten(-1, (-1, *(1,) * (message.groups.axes - 1)))
