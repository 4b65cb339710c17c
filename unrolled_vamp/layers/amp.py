"""One AMP iteration."""

import math

import torch
from torch import Tensor, nn

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.messages import WHOLE_VECTOR, Bounds, EachEntry, Groups, Message
from unrolled_vamp.core.tensors import abs2, matmul
from unrolled_vamp.core.values import Offset, Tunable
from unrolled_vamp.layers.base import Layer, State, Tuned, has_moved
from unrolled_vamp.layers.entry_variances import (
    EntryVariances,
    entry_steps,
    scored_noise,
    with_running_mean,
)
from unrolled_vamp.layers.tuning import Tuning
from unrolled_vamp.operators.base import Operator, Problem

# Under a thin matrix an entry's own error comes back to it from its few rows, with the opposite
# sign. Half steps cancel an oscillation of period two.
THIN_DAMPING = 0.5
_OUTLIER = 3.0  # A robust layer lets no residual count for more than so many deviations.


def amp_step(operator: Operator, like: Tensor) -> Tensor:
    """The c for which √c A has unit columns on average, or 1 if A is that already, up to chance."""
    mean_square = operator.energy(like) / operator.columns
    # This is five standard deviations of that mean square, for a matrix of Gaussian entries.
    chance = 5 * (2 / (operator.measurement_count(like) * operator.columns)) ** 0.5
    return torch.where((mean_square - 1).abs() <= chance, 1.0, mean_square.reciprocal())


class LearnedAdjoint(nn.Module):
    """LAMP's matrix B = Aᴴ + Δ."""

    def __init__(self, operator: Operator) -> None:
        super().__init__()
        entry = math.sqrt(float(operator.energy(torch.zeros(1, dtype=torch.float64)).mean()))
        entry /= math.sqrt(operator.rows * operator.columns)
        self.change = Offset((operator.rows, operator.columns), operator.is_complex, 0.1 * entry)

    def forward(self, x: Tensor, residual: Tensor, step: Tensor, problem: Problem) -> Tensor:
        """What it adds to r: c Δ z."""
        return step * matmul(residual, self.change.like(residual))


class AMPLayer(Layer):
    """One AMP iteration, with c = 1 for a matrix of unit columns:

        r = x + c Aᴴ z;    t = c ‖z‖²/M;    x = g(r, t);    z = y − A x + b z,  b = α N/M

    From :meth:`start_with` a matrix's squared entries, each entry has a variance of its own:

        v = |A|² (t ∂g/∂r);    z = y − A x + v s;    s = z/(v + σ²)
        t = 1/(|A|²ᵀ (v + σ²)⁻¹);    r = x + t Aᴴ s;    x = g(r, t)

    There σ² is fitted to z unless it is known, and damping acts on s, (v + σ²)⁻¹ and the x in r.
    Under a matrix with only a few non-zeros in a column, the estimate is g at a running mean of r.

    Args:
        noise: a tunable factor on t. With None, t is no variance but the step t ← c + b t, under
            which the fixed point of a proximal map is the minimum of its penalty.
        damping: the weight of the new x, z and step.
        matrices: learned additions to r, with a factor ``gain`` on c.
        corrected: False for b = 0, which is a proximal gradient step.
        momentum: μ, to go on from x + μ (x − the x before).
        tuning: fits the prior to each signal, and estimates σ² in either form.
        robust: with a variance for each entry, widen v so that no z is an outlier under it.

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
        tuning: Tuning | None = None,
        robust: bool = False,
    ) -> None:
        super().__init__()
        self.denoiser, self.noise, self.damping, self.matrices = denoiser, noise, damping, matrices
        # A longer step helps most. Training finds that faster through one factor than through B.
        self.gain = None if matrices is None else Tunable(1.0)
        self.corrected, self.momentum = corrected, momentum
        self.tuning, self.robust = tuning, robust

    @staticmethod
    def start(problem: Problem, step: Tensor, first: Tensor) -> State:
        """x = 0 and z = y, with c = ``step`` and the ``first`` t."""
        zeros = Message(problem.zeros(), first, Groups(len(problem.operator.input_shape)))
        return State.before(zeros, problem, output=Message(problem.y, step, WHOLE_VECTOR))

    @staticmethod
    def start_with(squares: Operator | None, problem: Problem, damps: bool = True) -> State:
        """The start with a variance for each entry, or the textbook's if ``squares`` is None.

        Under a thin matrix it ``damps`` the layers that have no damping of their own.
        """
        operator, zeros = problem.operator, problem.zeros()
        if squares is None:
            step = amp_step(operator, problem.y).expand_as(problem.noise_variance)
            return AMPLayer.start(problem, operator.per_signal(step), problem.power)
        noise = problem.noise_variance
        if not problem.noise_is_known:
            noise = noise.maximum(Tuning().first_noise_share * problem.output_power)
        # A product of operators only estimates its ‖A‖_F², which the squares give exactly.
        ones = torch.ones_like(zeros.real)
        energy = operator.sum_measurements(squares.product(ones))
        power = problem.power * operator.per_signal(operator.energy(noise) / energy)
        first = Message(zeros, power * ones, Groups(len(operator.input_shape)))
        damping, zero = THIN_DAMPING if damps and squares.is_thin else 1.0, noise.new_zeros(())
        kept = EntryVariances(squares, damping, (zero,) * 3, (zero,) * 3)
        return State.before(first, problem, noise_variance=noise).keeping(kept)

    def forward(self, state: State, problem: Problem) -> State:
        if self.tuning is not None and state.tuned is None:
            prior = self.denoiser.fitted(self.tuning.limits(problem), state.estimate)
            state = state._replace(tuned=Tuned(prior))
        kept = state.find(EntryVariances)
        return self._textbook(state, problem) if kept is None else self._each(state, kept, problem)

    def _each(self, state: State, kept: EntryVariances, problem: Problem) -> State:
        assert state.message is not None and self.noise is not None
        (x, uncertainty, groups), operator = state.message, problem.operator
        v, noise = kept.squares.product(uncertainty), state.noise_in(problem)
        z = problem.y - operator.product(x) + v * kept.damped[1]
        if self.robust:
            v = v.maximum(abs2(z) / _OUTLIER**2 - operator.per_measurement(noise))
        if not problem.noise_is_known:
            noise = scored_noise(abs2(z), v, noise, problem)
        precision = torch.reciprocal(v + operator.per_measurement(noise))
        weight = kept.damping if self.damping is None else self.damping.like(z)
        pairs = zip((x, z * precision, precision), kept.damped, strict=True)
        point, s, precision = damped = tuple(weight * a + (1 - weight) * b for a, b in pairs)
        t = entry_steps(kept.squares, precision, problem)
        noisy = Message(point + t * operator.adjoint_product(s), t * self.noise.like(t), groups)
        new = self.denoise(noisy._replace(groups=EachEntry(groups.axes)), state, problem)
        assert new.divergence is not None
        # A learned shrinker may slope downwards in places, and a variance must not follow it.
        message = Message(new.denoised, t * new.divergence.relu(), groups)
        new = new._replace(noisy=noisy, message=message, noise_variance=noise)
        new = new.keeping(kept._replace(damped=damped))
        if not kept.squares.is_thin:
            return new
        new, mean = with_running_mean(new, problem)
        return new._replace(estimate=self.denoise(mean, state, problem).denoised)

    def denoise(self, noisy: Message, state: State, problem: Problem) -> State:
        if self.tuning is None or state.tuned is None or state.tuned.prior is None:
            return super().denoise(noisy, state, problem)
        prior, whole = state.tuned.prior, noisy._replace(groups=Groups(noisy.groups.axes))
        (value, divergence), refit = prior.denoise(whole, self.tuning.limits(problem))
        if isinstance(noisy.groups, EachEntry):
            divergence = prior.posterior(noisy).variance / noisy.variance
        return state._replace(
            estimate=value, noisy=noisy, denoised=value, divergence=divergence, tuned=Tuned(refit)
        )

    def _textbook(self, state: State, problem: Problem) -> State:
        assert state.message is not None and state.output is not None
        (x, t, groups), (z, step, _), operator = state.message, state.output, problem.operator
        longer = step if self.gain is None else step * self.gain.like(z)
        r = torch.addcmul(x, longer, operator.adjoint_product(z))
        if self.matrices is not None:
            r = r + self.matrices(x, z, longer, problem)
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
            if self.tuning is not None and not problem.noise_is_known:
                # At a fixed point ‖z‖²/M is σ² + b ‖z‖²/M. Far from one, b may pass 1.
                noise = operator.signal_mean(energy * (1 - b).clamp_min(0.05))
                new = new._replace(noise_variance=noise.maximum(problem.noise_variance))
        if self.damping is not None:
            weight = self.damping.like(z)
            pairs = (x, point), (z, residual), (t, next_t)
            point, residual, next_t = (torch.lerp(a, b, weight.to(b.dtype)) for a, b in pairs)
        # Damping and momentum blur a proximal map's exact zeros, so its own output is the estimate.
        estimate = new.denoised if self.noise is None else point
        message, output = Message(point, next_t, groups), Message(residual, step, WHOLE_VECTOR)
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
