"""The readout that tunes a network to one matrix."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from unrolled_vamp.core.checks import check_count
from unrolled_vamp.core.messages import Posterior
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import abs2, join_parts, matmul, seeded, split_parts, to_double
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.denoisers.vector_mixture import VectorMixture
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.solver import Blend, Solution
from unrolled_vamp.layers.starts import fall_back
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.operators.matrices.dense import Dense
from unrolled_vamp.tasks.signals.cnn import ModulatedCNN
from unrolled_vamp.tasks.signals.posterior import MeasuredMixture
from unrolled_vamp.tasks.signals.stationary import StationaryGaussian

# The CNN's dilations on signals of one, two and three axes.
_DILATIONS = (1, 2, 4, 8, 16, 32, 1, 2), (1, 2, 4, 8, 1), (1, 2, 1)


@register
class TunedReadout(nn.Module):
    """Blends the layers' answer x̂ with that of a small network, trained for one ``operator``.

        x̂ ← x̂ + θ (f + W(y − A f) − x̂)

    W is the Wiener estimator under ``gaussian``. The network reads y, whitened under that Gaussian,
    and gives f, by which it moves the Gaussian's mean. So its answer fits y as Wiener's does. It is
    a CNN over signals of the shape ``grid``, (channels, *lengths), or without one a perceptron, and
    has ``width`` hidden channels. It also gives each entry's variance. An ``inner`` readout is
    applied first.

    Attributes:
        share: θ. It is 0 at construction, which leaves the layers' answer as it is. Under another
            noise than the ``noise_variance`` of training, it is divided by the square of the factor
            by which that changes the Wiener estimate's error.
        variance_factor: the ratio of the network's errors to its variances on held-out signals.
        sizes: the least and the greatest root mean square of a whitened y that it is trusted with.
            Any other signal gets θ = 0, and so does one under another matrix, weights or gaps.
    """

    blends = True
    """Tells a network that its layers give a full answer without this readout."""

    def __init__(
        self,
        operator: Dense,
        gaussian: VectorMixture | StationaryGaussian,
        noise_variance: float,
        width: int,
        grid: Sequence[int] | None = None,
        inner: nn.Module | None = None,
        share: float = 0.0,
        variance_factor: float = 1.0,
        sizes: Sequence[float] = (0.0, 0.0),
    ) -> None:
        super().__init__()
        self.operator, self.gaussian, self.grid, self.inner = operator, gaussian, grid, inner
        self.share, self.variance_factor, self.sizes = share, variance_factor, sizes
        self.width = check_count("width", width, high=1024)
        # This maps x to the rotated measurements Uᴴy, which are real if x is.
        matrix = to_double(operator.singular_values.value[:, None] * operator.right.value)
        (rank, length), (mean, power) = matrix.shape, gaussian.moments()
        crosses = gaussian.covariances_times(matrix.mH)
        self.wiener = MeasuredMixture(matrix, torch.ones(1), mean[None], crosses)
        variances, gains = self.wiener.variances.value[0], self.wiener.gains.value[0]
        # The floors keep rounding errors from being whitened into features.
        self.noise_variance = max(noise_variance, 1e-8 * float(variances.mean()))
        errors = gaussian.diagonals()[0] - (1 / (variances + self.noise_variance)) @ abs2(gains)
        self.deviation = FixedArray(errors.maximum(1e-8 * power).sqrt())
        self.matrix, self.spread = FixedArray(matrix), FixedArray(power.sqrt())
        self.probe = FixedArray(torch.randn(length, generator=seeded(0, "probe")))
        parts = 1 + crosses.is_complex()
        if grid is None:
            self.net: nn.Module = _perceptron(parts * rank + 1, width, (parts + 1) * length)
        else:
            self.places = nn.Parameter(torch.zeros(2, length))  # These say where an entry lies.
            inputs, outputs, axes = grid[0] * (2 * parts + 3), grid[0] * (parts + 1), len(grid) - 1
            self.net = ModulatedCNN(inputs, outputs, 1, width, _DILATIONS[axes - 1], axes)

    def posterior(self, y: Tensor, noise: Tensor | float) -> tuple[Posterior, Tensor]:
        """The small network's own answer to y (count, M), and the size of each whitened y."""
        y, wiener = self.operator.rotate(y), self.wiener
        noise = noise + y.real.new_zeros(1)
        _, (residuals,), (variances,) = wiener.e_step(y, noise.clamp_min(self.noise_variance))
        size = (abs2(residuals) / variances).mean(-1, keepdim=True).sqrt().clamp_min(1e-6)
        white = residuals / (size * variances.sqrt())
        matrix, deviation = self.matrix.like(y), self.deviation.like(y)
        unit, dtype = deviation.square().mean().sqrt(), next(self.net.parameters()).dtype
        if self.grid is None:
            features = torch.cat([*split_parts(white), size.log()], -1).to(dtype)
            outputs = self.net(features).unflatten(-1, (-1, len(deviation))).movedim(1, 0)
        else:
            # The CNN reads the Wiener estimate, and the back-projection, which shows more detail.
            linear = matmul(white / variances.sqrt(), wiener.gains.like(y)[0]) / self.spread.like(y)
            back = matmul(matmul(white, wiener.modes.like(y)[0].T), matrix.conj())
            back = back / abs2(matrix).sum(0).mean().sqrt()
            fields = *split_parts(linear), *split_parts(back), deviation / unit, *self.places
            features = torch.stack(torch.broadcast_tensors(*fields), -1).unflatten(1, self.grid)
            outputs = self.net(features.movedim(1, -2).flatten(-2), size.log())[0]
            outputs = outputs.unflatten(-1, (self.grid[0], -1)).movedim((-1, -2), (0, 2)).flatten(2)
        shift = unit * size * join_parts(outputs[1:].to(size.dtype))
        # The tanh bounds the exponent, so that a bad training step cannot overflow.
        variance = (size * deviation).square() * (8 * torch.tanh(outputs[0] / 8)).exp()
        mean = shift + wiener(y - matmul(shift, matrix.T), noise)[0]
        return Posterior(mean, self.variance_factor * variance), size

    def _error_ratio(self, noise: Tensor) -> Tensor:
        """The Wiener estimate's expected error under this noise, over that in training."""
        variances, gains = self.wiener.variances.like(noise)[0], self.wiener.gains.like(noise)[0]
        lost_precisions = 1 / (variances + self.noise_variance) - 1 / (variances + noise)
        added = (abs2(gains).sum(1) * lost_precisions).sum(-1, keepdim=True)
        return (1 + added / self.deviation.like(noise).square().sum()).clamp_min(1e-6)

    def _has_own_matrix(self, problem: Problem) -> Tensor | None:
        """Which signals the matrix of training measured, unweighted. None if its form differs."""
        given, own, zeros = problem.operator, self.operator, problem.zeros()
        forms = {(each.input_shape, each.output_shape, each.is_complex) for each in (given, own)}
        if len(forms) > 1 or zeros.is_complex() != self.wiener.gains.is_complex:
            return None
        product, other = (each.product(zeros + self.probe.like(zeros)) for each in (own, given))
        is_same = (other - product).abs() <= 1e-4 * product.abs().amax(-1, keepdim=True)
        is_unweighted = True if problem.weights is None else problem.weights == 1
        return (is_same & is_unweighted).all(-1, keepdim=True)

    def forward(self, run: Solution, states: Sequence[State]) -> Solution:
        run = (self.inner or fall_back)(run, states)
        if (is_own := self._has_own_matrix(run.problem)) is None:
            return run
        y, state, noise = run.problem.y, run.state, run.state.noise_in(run.problem)
        answer, size = self.posterior(y.reshape(-1, y.shape[-1]), noise.reshape(-1, 1))
        mean, variance = (field.reshape(state.estimate.shape) for field in answer)
        is_used = is_own & (size.clamp(*self.sizes) == size).reshape(noise.shape)
        ratio = self._error_ratio(noise)
        share = torch.where(is_used, self.share / ratio.maximum(1 / ratio).square(), 0)
        estimate, *earlier = (
            torch.where(is_used, x + share * (mean - x), x) for x in (state.estimate, *run.earlier)
        )
        before = state.find(Blend) or Blend(torch.ones_like(share), torch.zeros_like(share))
        added = torch.where(is_used, share * variance * ratio.clamp_min(1), 0)
        blend = Blend((1 - share) * before.kept, (1 - share) * before.added + added)
        state = state.keeping(blend)._replace(estimate=estimate)
        return run._replace(state=state, earlier=tuple(earlier))


def _perceptron(inputs: int, width: int, outputs: int) -> nn.Sequential:
    """Three hidden layers. The last layer starts at zero, so the untrained output is zero."""
    hidden = [
        part for size in (inputs, width, width) for part in (nn.Linear(size, width), nn.SiLU())
    ]
    last = nn.Linear(width, outputs)
    for weight in last.parameters():
        nn.init.zeros_(weight)
    return nn.Sequential(*hidden, last)
