"""State evolution of AMP with a variance for each entry, by blocks of like columns.

Entry n reaches the denoiser as r = x + N(0, τₙ). With S = |A|² and the layer's own v and t,

    E|z|² = σ² + S mse;    τ = t² Sᵀ (E|z|² / (v + σ̂²)²);    mse = E|g(r, t) − x|²

where σ̂² is the noise variance that the layer assumes. Columns with a like t form a block, which
shares the integrals over r. So the blocks of the matrix need not be known, or exist.
"""

import math
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from unrolled_vamp.core.errors import OutsideTheory
from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.layers.entry_variances import entry_steps, scored_noise
from unrolled_vamp.networks.base import Network
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.squares import FEWEST_ENTRIES
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.theory.evolution.driver import Evolution
from unrolled_vamp.theory.evolution.prediction import Loss, Prediction, apply_loss
from unrolled_vamp.theory.evolution.signals import Signals, prior_samples

# Within a block t varies by at most 2 dB, over which a straight line follows the error to 1%.
_BLOCK_WIDTH = 0.2 * math.log(10)
_SAMPLES = 2**12  # So many quasi-random points give each integral to about 1% as well.


class _Inputs(NamedTuple):
    """One layer's denoiser, with each entry's assumed and true variance of r − x."""

    denoiser: Any
    assumed: Tensor
    true: Tensor

    def means(self, samples: tuple[Tensor, ...], *functions: Any) -> list[Tensor]:
        """Each entry's E f(x̂, x, (r − x)/τ), interpolated between the two ends of its block."""
        (x, normal, weights), (t, order) = samples, self.assumed.sort()
        is_last = (t.detach().log() / _BLOCK_WIDTH).round().diff() > 0
        edge = is_last.new_ones(1)
        ends = order[torch.cat([is_last, edge]) | torch.cat([edge, is_last])]
        knots, deviations = self.assumed[ends], self.true[ends, None].sqrt()
        estimate = self.denoiser.denoise(Message(x + deviations * normal, knots[:, None]))
        above = torch.searchsorted(knots.detach(), self.assumed.detach())
        below = (above - 1).relu()
        share = (self.assumed - knots[below]) / (knots[above] - knots[below]).clamp_min(1e-100)
        means = (
            f(estimate, x.expand_as(estimate), normal / deviations) @ weights for f in functions
        )
        return [mean[below].lerp(mean[above], share) for mean in means]


class BlockPrediction(Prediction):
    """A :class:`Prediction` that also has ``entry_mse``, each entry's MSE, shaped (depth, N)."""

    def __init__(
        self, net: Network, prior: Prior, matrix: Any, noise: float, is_complex: bool
    ) -> None:
        squares = matrix.squared()
        self._samples = x, _, weights = prior_samples(prior, is_complex, True, _SAMPLES)
        signals = Signals(x[None, None], None, None, weights)
        mse = signals.power.flatten().expand(matrix.input_shape)
        # The layers read only the size of y, which is the same as that of this one.
        y = matrix.check_measurements((squares.product(mse) + noise).detach().sqrt())
        problem = net.problem_for(y, matrix, None)
        state = net.start(problem)
        assert state.message is not None
        uncertainty, assumed_noise = state.message.variance, state.noise_in(problem)
        self._inputs, rows = [], []
        layer: Any
        for layer in net.layers:
            v, energy = squares.product(uncertainty), squares.product(mse) + noise
            if not problem.noise_is_known:
                assumed_noise = scored_noise(energy, v, assumed_noise, problem)
            precision = torch.reciprocal(v + assumed_noise)
            t = entry_steps(squares, precision, problem)
            true = t.square() * squares.adjoint_product(energy * precision.square())
            inputs = _Inputs(layer.denoiser, t * layer.noise.value, true.clamp_min(1e-100))
            # Stein's identity gives the mean derivative, with its gradient even at a kink.
            mse, slope = inputs.means(
                self._samples,
                lambda estimate, x, _: abs2(estimate - x),
                lambda estimate, x, ratio: ((estimate - x) * ratio.conj()).real,
            )
            uncertainty = t * slope.relu()
            self._inputs.append(inputs)
            rows.append(torch.stack([mse, true, inputs.assumed, slope]))
        fields = torch.stack(rows, 1)
        self.entry_mse = fields[0]
        run = Evolution(signals, *fields.mean(-1, keepdim=True))
        super().__init__([run], _no_covariances, (net, prior))

    def _expectation(self, loss: Loss, layer: int) -> Tensor:
        self._check_unchanged()
        inputs = self._inputs[layer]
        return inputs.means(self._samples, lambda e, x, _: apply_loss(loss, e, x))[0].mean()


def covered_prior(net: Network, prior: Any, squares: Operator) -> Prior:
    """The prior, or ``OutsideTheory`` if the recursion would get this problem wrong."""
    if squares.is_thin:
        reason = (
            f"this matrix has in effect fewer than {FEWEST_ENTRIES} non-zeros in a column, and a "
            "sum of so few errors is not Gaussian. Measure the error with evaluate"
        )
    elif any(layer.mixes_layers for layer in net.layers):
        reason = "this network is damped, which an uneven matrix with full columns does not need"
    elif not (isinstance(prior, Prior) and prior.separable) or len(squares.input_shape) > 1:
        reason = "it takes a prior that all entries of a vector share, and not given signals"
    else:
        return prior
    raise OutsideTheory(f"State evolution by blocks does not hold here: {reason}.")


def _no_covariances() -> NoReturn:
    raise OutsideTheory("State evolution by blocks gives no covariances between layers.")
