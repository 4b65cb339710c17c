"""One AMP iteration."""

import math

import torch
from torch import Tensor, nn

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.messages import Bounds, Groups, Message
from unrolled_vamp.core.tensors import abs2, matmul
from unrolled_vamp.core.values import Offset, Tunable
from unrolled_vamp.layers.base import Layer, State, has_moved
from unrolled_vamp.operators.base import Operator, Problem


def amp_step(operator: Operator, like: Tensor) -> Tensor:
    """The c for which √c A has unit columns on average, or 1 if A is that already, up to chance."""
    mean_square = operator.energy(like) / operator.columns
    # This is five standard deviations of that mean square, for a matrix of Gaussian entries.
    chance = 5 * math.sqrt(2 / (operator.rows * operator.columns))
    return torch.where((mean_square - 1).abs() <= chance, 1.0, mean_square.reciprocal())


class LearnedAdjoint(nn.Module):
    """LAMP's matrix B = Aᴴ + Δ."""

    def __init__(self, operator: Operator) -> None:
        super().__init__()
        entry = math.sqrt(float(operator.energy(torch.zeros(1, dtype=torch.float64)).mean()))
        entry /= math.sqrt(operator.rows * operator.columns)
        self.change = Offset((operator.rows, operator.columns), operator.is_complex, 0.1 * entry)

    def forward(self, x: Tensor, residual: Tensor, step: Tensor, y: Tensor) -> Tensor:
        """What it adds to r: c Δ z."""
        return step * matmul(residual, self.change.like(residual))


class AMPLayer(Layer):
    """One AMP iteration, with c = 1 for a matrix of unit columns:

        r = x + c Aᴴ z;    t = c ‖z‖²/M;    x = g(r, t);    z = y − A x + b z,  b = α N/M

    Args:
        noise: a tunable factor on t. With None, t is no variance but the step t ← c + b t, under
            which the fixed point of a proximal map is the minimum of its penalty.
        damping: the weight of the new x, z and step.
        matrices: learned additions to r, with a factor ``gain`` on c.
        corrected: False for b = 0, which is a proximal gradient step.
        momentum: μ, to go on from x + μ (x − the x before).

    >>> from unrolled_vamp import AMP, IIDGaussian, SoftThreshold
    >>> net = AMP(IIDGaussian(20, 40), SoftThreshold())
    >>> problem = net.make_problem(torch.ones(20))
    >>> AMPLayer(SoftThreshold(), Tunable(1.0))(net.start(problem), problem).estimate.shape
    torch.Size([40])
    """

    def __init__(
        self,
        denoiser: Denoiser,
        noise: Tunable | None,
        damping: Tunable | None = None,
        matrices: nn.Module | None = None,
        *,
        corrected: bool = True,
        momentum: float = 0.0,
    ) -> None:
        super().__init__()
        self.denoiser, self.noise, self.damping, self.matrices = denoiser, noise, damping, matrices
        # A longer step helps most. Training finds that faster through one factor than through B.
        self.gain = None if matrices is None else Tunable(1.0)
        self.corrected, self.momentum = corrected, momentum

    @staticmethod
    def start(problem: Problem, step: Tensor, first: Tensor) -> State:
        """x = 0 and z = y, with c = ``step`` and the ``first`` t."""
        zeros = Message(problem.zeros(), first, Groups(len(problem.operator.input_shape)))
        return State.before(zeros, problem, output=Message(problem.y, step))

    def forward(self, state: State, problem: Problem) -> State:
        assert state.message is not None and state.output is not None
        (x, t, groups), (z, step, _), operator = state.message, state.output, problem.operator
        longer = step if self.gain is None else step * self.gain.like(z)
        r = torch.addcmul(x, longer, operator.adjoint_product(z))
        if self.matrices is not None:
            r = r + self.matrices(x, z, longer, problem.y)
        noisy = Message(r, t, groups)
        if self.noise is not None:
            energy = operator.per_signal(
                operator.sum_measurements(abs2(z)) / operator.measurement_count(z)
            )
            variance = step * energy * self.noise.like(z)
            noisy = Bounds().clip_variance(Message(r, variance, groups), problem.power)
        new = self.denoise(noisy, state, problem)
        point, next_t = new.denoised, t
        if self.momentum:
            point = torch.lerp(point, state.estimate, -self.momentum)
        residual = problem.y - operator.product(point)
        if self.corrected:
            assert new.divergence is not None
            ratio = operator.columns / operator.measurement_count(z)
            b = new.divergence * (operator.per_signal(ratio) if torch.is_tensor(ratio) else ratio)
            batch = operator.per_measurement(b.flatten(-groups.axes))
            residual = torch.addcmul(residual, batch, z)
            next_t = step + b * t if self.noise is None else t
        if self.damping is not None:
            weight = self.damping.like(z)
            pairs = (x, point), (z, residual), (t, next_t)
            point, residual, next_t = (torch.lerp(a, b, weight.to(b.dtype)) for a, b in pairs)
        # Damping and momentum blur a proximal map's exact zeros, so its own output is the estimate.
        estimate = new.denoised if self.noise is None else point
        message, output = Message(point, next_t, groups), Message(residual, step)
        return new._replace(estimate=estimate, message=message, output=output)

    def clipped(self, state: State, problem: Problem) -> Tensor:
        low, high = Bounds().variance_limits(problem.power)
        outside = (state.noisy.variance <= low) | (state.noisy.variance >= high)
        return outside & (self.noise is not None)

    @property
    def mixes_layers(self) -> bool:
        return self.damping is not None

    def outside_theory(self) -> str | None:
        if not self.corrected or self.momentum:
            return "its layers have no Onsager term"
        if self.noise is None:
            return "its variances are step sizes; theory.lasso_risk gives its limit"
        if has_moved(self.matrices) or has_moved(self.gain):
            return "its learned matrices are no longer independent of the errors they act on"
        return None

    def extra_repr(self) -> str:
        return f"corrected={self.corrected}, momentum={self.momentum:g}"
