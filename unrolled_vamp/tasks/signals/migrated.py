"""The parts that a stored ``WarmVAMP`` or ``ConvDenoiser`` needs beside the shared ones.

Only ``io/migrations.py`` names them. They define what the weights in those files compute.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from unrolled_vamp.core.checks import check_count
from unrolled_vamp.core.messages import WHOLE_VECTOR, Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import matmul, to_complex, to_double, to_precision
from unrolled_vamp.core.values import FixedArray, Tunable
from unrolled_vamp.denoisers.probed import ProbedDenoiser
from unrolled_vamp.denoisers.vector_mixture import VectorMixture
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.solver import Solution
from unrolled_vamp.layers.starts import Start
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.tasks.signals.cnn import ModulatedCNN
from unrolled_vamp.tasks.signals.posterior import DensePosterior, MeasuredMixture


@register
class CorrectedPrior(ProbedDenoiser):
    """g(r, t) = w + √t · CNN(w, its differences, r − w, t), with w the prior's posterior mean."""

    mean: Tensor
    units: Tensor

    def __init__(
        self, prior: VectorMixture | Prior, channels: int, dilations: list[int], is_complex: bool
    ) -> None:
        super().__init__()
        check_count("The number of dilations", len(dilations), high=64)
        self.prior, self.channels = prior, check_count("channels", channels, high=512)
        self.dilations, self.is_complex = dilations, is_complex
        self.stack = ModulatedCNN(3 * (1 + is_complex), 1 + is_complex, 1, channels, dilations)
        self.register_buffer("mean", torch.view_as_real(to_complex(prior.moments()[0].detach())))
        self.register_buffer("units", torch.ones(2))

    def moments(self) -> tuple[Tensor, Tensor]:
        return self.prior.moments()

    def denoise(self, message: Message) -> Tensor:
        r, base, deviation = message.value, self.prior(message).value, message.variance.sqrt()
        mean, (size, roughness) = to_precision(self.mean, r), to_precision(self.units, r)
        centred = base - (torch.view_as_complex(mean) if self.is_complex else mean[..., 0])
        steps = centred - torch.cat([centred[..., :1], centred[..., :-1]], -1)
        features = torch.stack([centred / size, steps / roughness / 2, (r - base) / deviation], -1)
        features = torch.view_as_real(features).flatten(-2) if self.is_complex else features
        level = (deviation / roughness).log().mean(-1).expand(r.shape[:-1]).reshape(-1, 1)
        # The probe of the divergence takes a step that only the precision of r resolves.
        weights = {name: weight.to(level) for name, weight in self.stack.named_parameters()}
        inputs = features.reshape(-1, *features.shape[-2:]), level
        parts, _ = torch.func.functional_call(self.stack, weights, inputs)
        change = torch.complex(parts[..., 0], parts[..., 1]) if self.is_complex else parts[..., 0]
        return base + deviation * change.reshape(r.shape)


@register
class PosteriorStart(Start):
    """Starts at x̂ = E[x | y] under a mixture, with r₁ = x̂ + t Aᴴ S⁻¹ (y − A μ).

    ``matrix`` is diag(s) Vᴴ, of the network's own dense operator. With no ``step`` t, x̂ is final.
    """

    suits_one_matrix = True

    def __init__(self, matrix: Tensor, prior: VectorMixture, step: float | None) -> None:
        super().__init__()
        self.matrix, self.prior = FixedArray(matrix), prior
        self.step = None if step is None else Tunable(step)
        crosses = prior.covariances_times(matrix.mH)
        self.posterior = MeasuredMixture(matrix, prior.weights.value, prior.means.value, crosses)

    def forward(self, problem: Problem) -> State:
        y, noise = problem.prepared.reshape(-1, self.matrix.shape[0]), problem.noise_variance
        x, score = self.posterior(y, noise.reshape(-1, 1))
        t = problem.power if self.step is None else self.step.like(y).expand(noise.shape)
        x, pull = (
            each.reshape(problem.zeros().shape)
            for each in (x, matmul(score, self.matrix.like(y).conj()))
        )
        noisy = Message(x + t * pull, t, WHOLE_VECTOR)
        return State(estimate=x, noisy=noisy, denoised=x, is_exact=self.step is None)

    def variance(self, state: State, problem: Problem) -> Tensor:
        y, noise = problem.prepared.reshape(-1, self.matrix.shape[0]), problem.noise_variance
        every = torch.ones_like(y, dtype=torch.bool)
        posterior = DensePosterior(self.posterior, self.prior.diagonals(), to_double(y), every)
        variance = posterior.variance(noise.reshape(-1, 1).double())
        return variance.reshape(state.estimate.shape).to(noise)


@register
class MeasuredModesReadout(nn.Module):
    """Moves x₁ to the LMMSE stage's answer x₂, but only along the modes that A measures well."""

    def __init__(self, variance: float) -> None:
        super().__init__()
        self.variance = Tunable(variance)

    def forward(self, solution: Solution, states: Sequence[State]) -> Solution:
        (operator, _, y, noise, *_), state = solution.problem, solution.state
        assert state.message is not None
        message = state.message._replace(variance=self.variance.like(y).expand(noise.shape))
        gap = message.value + operator.step(message, y, noise) - state.denoised
        measured = operator.step(message._replace(value=-gap), torch.zeros_like(y), noise)
        return solution._replace(state=state._replace(estimate=state.denoised + measured))
