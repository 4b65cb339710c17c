"""VAMP that starts from the best estimate that a covariance, or a mixture of them, can give."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_count, check_flag, check_positive
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Bounds
from unrolled_vamp.core.registry import register
from unrolled_vamp.denoisers.vector_mixture import VectorMixture
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.starts import moment_start
from unrolled_vamp.layers.vamp import VAMPLayer
from unrolled_vamp.networks.base import Network
from unrolled_vamp.networks.claims import ErrorEstimate, denoiser_claim
from unrolled_vamp.networks.health import Run
from unrolled_vamp.networks.parts import MAX_DEPTH
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.operators.matrices.dense import Dense
from unrolled_vamp.tasks.signals.convolutional import ConvDenoiser
from unrolled_vamp.tasks.signals.held import Held, PosteriorLayer


@register
class WarmVAMP(Network):
    """A network for correlated signals and one dense matrix: y (*batch, M) to x̂ (*batch, N).

    Its first layer is the exact posterior mean under a :class:`VectorMixture`. For one Gaussian
    that is the best linear estimator, and the other layers (see :class:`Held`) leave it as it
    is until they are trained. State evolution does not cover this network.

    Args:
        operator: A, as an (M, N) array or an ensemble.
        denoiser: a :class:`ConvDenoiser` built on a mixture, which all layers share; or the
            mixture itself, for which one layer is all it takes.
        noise_variance: σ², 0 for none; None to give it at each call.
        variance: the t at which the layers start; by default half of VAMP's fixed point.

    >>> twins = VectorMixture.from_covariances([1.0], [[0.0, 0.0]], torch.ones(1, 2, 2))
    >>> WarmVAMP([[1.0, 0.0]], ConvDenoiser(twins), 1.0, depth=4)(torch.tensor([6.0]))
    tensor([3.0000, 3.0000])
    """

    def __init__(
        self,
        operator: Any,
        denoiser: VectorMixture | ConvDenoiser,
        noise_variance: float | None = None,
        depth: int = 1,
        *,
        learn: bool = False,
        variance: float | None = None,
    ) -> None:
        super().__init__(operator, noise_variance)
        depth, dense = check_count("depth", depth, high=MAX_DEPTH), self.operator
        prior = denoiser.prior if isinstance(denoiser, ConvDenoiser) else denoiser
        if not isinstance(prior, VectorMixture):
            raise InputError("WarmVAMP needs a VectorMixture, or a ConvDenoiser built on one.")
        if not isinstance(dense, Dense):
            raise InputError(
                "WarmVAMP needs one fixed matrix, with no gradient. Otherwise use VAMP."
            )
        if prior.length != dense.columns:
            raise InputError(
                f"The mixture's signals have {prior.length} entries, but the matrix has "
                f"{dense.columns} columns."
            )
        if variance is None:
            variance = _matched_variance(dense, prior, self.noise_variance or 0.0) / 2
        self.variance, self.learn = check_positive("variance", variance), check_flag("learn", learn)
        self.is_complex, shared = denoiser.is_complex, copy.deepcopy(denoiser)
        self.stack([PosteriorLayer(dense, prior, shared, self.variance)])
        self.stack(VAMPLayer(shared, rule=Held(self.variance)) for _ in range(depth - 1))
        self.layers.requires_grad_(learn)

    def first_state(self, problem: Problem) -> State:
        return moment_start(None, problem, Bounds())  # The first layer reads only y.

    def claim(self, run: Run) -> ErrorEstimate:
        problem, first = run.problem, self.layers[0]
        assert isinstance(first, PosteriorLayer)
        prior: Any = getattr(self.denoiser, "prior", self.denoiser)
        y, noise = (
            field.reshape(-1, field.shape[-1])
            for field in (problem.prepared, problem.noise_variance)
        )
        variance = first.posterior.variance(y, noise, prior.diagonals().double())
        variance = variance.reshape(run.state.estimate.shape).to(noise)
        if self.depth > 1:
            # A held t cannot rise with the noise. The denoiser then keeps more degrees of freedom
            # than there are measurements, and does no better than the first layer.
            operator, refined = problem.operator, denoiser_claim(self.denoiser, run).variance
            overfits = self.denoiser(run.state.noisy).divergence > operator.rank / operator.columns
            variance = torch.where(overfits, variance.maximum(refined), refined)
        return ErrorEstimate(variance, assumes_mixing=False)

    def outside_theory(self, operator: Any = None) -> str:
        return "WarmVAMP starts at an exact posterior, and holds its Onsager coefficients"

    def matrix_weights(self) -> Iterator[Tensor]:
        yield self.layers[0].get_buffer("posterior.modes.exact")


def _matched_variance(operator: Dense, prior: VectorMixture, noise_variance: float) -> float:
    """VAMP's t₁ at its fixed point, were the denoiser each component's own Wiener filter."""
    squares = operator.singular_values.value.double().square().cpu()
    others = prior.floors.value.unsqueeze(1).expand(-1, prior.length - prior.rank)
    variances = torch.cat([prior.variances.value, others], 1).double().cpu()
    weights, power = prior.weights.value.double().cpu(), float(prior.moments()[1])
    t1 = check_positive("The mixture's variance", power)
    for _ in range(100):
        alpha = min(max(float(weights @ (variances / (variances + t1)).mean(1)), 1e-9), 1 - 1e-9)
        t2 = t1 * alpha / (1 - alpha)
        seen = float((squares / (squares + noise_variance / t2)).sum()) / prior.length
        t1 = min(max(t2 * (1 - seen) / max(seen, 1e-30), 1e-8 * power), 1e4 * power)
    # Rounded, so that a resumed run finds the same number on another machine.
    return float(f"{t1:.2g}")
