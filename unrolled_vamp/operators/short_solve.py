"""A solve of only a few steps, which a deep network uses under an ill-conditioned operator.

The first layers' solves need the most steps, although their r₂ is the roughest. So it takes fewer
products to stop them early and run more layers. A short solve is a linear
filter too, with a divergence of its own, so each layer's variances stay true.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.messages import Correction, Message
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.conjugate_gradients import may_be_any, ridge_regression
from unrolled_vamp.operators.lanczos import Quadrature
from unrolled_vamp.operators.workspace import Workspace

_STEPS = 6  # With the product for the residual, that makes 13 products.
# A run starts with short solves only if this many layers follow, and only if they raise log t₁ by
# over this much, about 1 dB. Where they lose less, a full solve costs little more.
_LEAST_LAYERS_LEFT, _LEAST_LOSS = 15, 0.25
# It keeps them while the layers that are left could make up each one's loss this many times over,
# at the latest layer's pace. But it never counts on more than the given number of layers for that.
_MARGIN, _MOST_LAYERS = 4, 6


class ShortSolve(NamedTuple):
    """A short solve of every signal, and which of them take it in place of a full one."""

    linear: Correction
    is_taken: Tensor

    def or_else(self, full: Correction) -> Correction:
        """Each signal's own choice of the two solves."""
        pairs = zip(self.linear, full, strict=True)
        return Correction(*(torch.where(self.is_taken, *pair) for pair in pairs))


def short_solve(
    operator: Operator, quadrature: Quadrature, message: Message, prepared: Workspace, ridge: Tensor
) -> ShortSolve | None:
    """The short solve at the ridge σ²/t₂, or None if no signal takes it.

    A signal whose progress slows, as it does near a fixed point, takes full solves from then on.
    So does every signal in the last layer. The run therefore ends where one with full solves would.
    """
    solutions, layers_left = prepared.solutions, prepared.layers_left
    assert solutions is not None
    previous = solutions.get("precision")
    may_take = layers_left >= _LEAST_LAYERS_LEFT if previous is None else may_be_any(previous > 0)
    if prepared.in_full or not may_take:
        return None
    (alpha, complement), (stretch, missed) = quadrature.shares(ridge), _on_nodes(quadrature, ridge)
    # The precisions are in units of 1/t₂. The loss and the gain are the logs of their ratios.
    precision = (complement - missed) / (alpha + missed)
    loss, variance = (complement / alpha / precision).log(), operator.signal_mean(message.variance)
    if previous is None:
        gain = precision.log1p() * (loss > _LEAST_LOSS)
    else:
        gain = (precision / variance / previous).log().where(previous > 0, 0)
    is_taken = loss.relu() < gain * min(layers_left / _MARGIN, _MOST_LAYERS)
    solutions["precision"] = (precision / variance * is_taken).detach()
    if not may_be_any(is_taken):
        return None
    step, _ = ridge_regression(
        operator.product,
        operator.adjoint_product,
        prepared.y - operator.product(message.value),
        ridge,
        _STEPS,
        sum_measurements=operator.sum_measurements,
        stretch=stretch,
    )
    shares = map(operator.per_signal, (alpha + missed, complement - missed))
    return ShortSolve(Correction(step, *shares), operator.per_signal(is_taken))


def _on_nodes(quadrature: Quadrature, ridge: Tensor) -> tuple[Tensor, Tensor]:
    """The best factor on the last step, and the share of 1 − α that the solve then misses.

    The steps run on the nodes, for a residual of the size that the model expects. They minimize the
    cost and not the error in x. Of all the points that they span, the one with the least error lies
    further along the last step. It is a projection of the exact
    solution, so t₁ = t₂ α/(1 − α) holds for it too.
    """
    exact_ridge = ridge.double()
    s, weights = (field.to(exact_ridge) for field in quadrature[:2])
    residual = weights.sqrt() * (s.square() + exact_ridge).sqrt()
    before, after = (
        ridge_regression(s.mul, s.mul, residual, exact_ridge, steps)[0]
        for steps in (_STEPS - 1, _STEPS)
    )
    last, error = after - before, s * residual / (s.square() + exact_ridge) - before
    stretch = (last * error).sum(-1, True) / last.square().sum(-1, True).clamp_min(1e-100)
    return stretch.to(ridge), (error - stretch * last).square().sum(-1, True).to(ridge)
