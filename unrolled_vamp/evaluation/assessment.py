"""Run a network, trained or not, and say which of its estimates to trust."""

from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import TensorLike, abs2
from unrolled_vamp.evaluation.familiarity import unfamiliar
from unrolled_vamp.evaluation.result import Assessment
from unrolled_vamp.evaluation.verdict import RELIABLE_NMSE, Verdict, decide
from unrolled_vamp.networks.base import Network
from unrolled_vamp.networks.trace import diverged

_FAILURE_NMSE = 0.1


@torch.no_grad()
def assess(
    network: Network, y: TensorLike, operator: Any = None, noise_variance: TensorLike | None = None
) -> Assessment:
    """``network(y, operator, noise_variance)``, with a predicted error and a verdict per signal.

    The predicted error is the larger of the last denoiser's α t and what the residual shows.
    Where the layers measure no α, or y is not linear in x, the checkpoint's validation error
    stands in. A trained network also distrusts measurements unlike those it was trained on.

    >>> from unrolled_vamp import VAMP, BernoulliGaussian, IIDGaussian
    >>> net = VAMP(IIDGaussian(250, 500), BernoulliGaussian(0.1), 0.0)
    >>> x = torch.stack([BernoulliGaussian(rho).sample(500, generator=0) for rho in (0.1, 0.6)])
    >>> assess(net, net.operator(x)).reliable
    tensor([ True, False])
    """
    measurement = network.measure(y, operator, noise_variance)
    operator, y = measurement.operator, measurement.y
    for state in network.states(measurement):
        estimate = state.estimate

    def total(field: Tensor) -> Tensor:
        return field.expand(estimate.shape).flatten(-len(operator.input_shape)).sum(-1)

    energy = total(abs2(estimate))
    # What a checkpoint records holds for its own matrix alone.
    recipe = (network.recipe if operator is network.operator else None) or {}
    *_, validation_db = recipe.get("result", {}).get("nmse_db") or [None]
    validated = None if validation_db is None else 10 ** (validation_db / 10)
    # Behind a likelihood y is not A x plus noise, so the residual says nothing, and α t alone
    # misses a wrong scale or a stall.
    is_linear = not any(hasattr(module, "likelihood") for module in network.modules())
    has_claim = is_linear and hasattr(state, "divergence")
    if has_claim:
        error = total(state.divergence.abs() * state.noisy.variance)
    else:
        error = energy * (validated or 0.0)
    failed = ~energy.isfinite()
    if is_linear:
        is_silent = (operator.sum_measurements(abs2(y)) == 0).squeeze(-1)
        failed |= diverged(estimate, measurement) & ~is_silent
        if network.solves:
            shown = operator.error_variance(state.noisy._replace(value=estimate), measurement)
            error = error.maximum(total(shown))
        error = error * ~is_silent
    predicted = torch.where(error > 0, error / (error + energy), 0.0)

    # A model that failed on its own validation data cannot know better here.
    if validated is not None and validated > _FAILURE_NMSE:
        predicted = predicted.clamp_min(validated)
    rows = y.reshape(-1, operator.rows)
    strange = torch.zeros_like(failed)
    for flags in unfamiliar(rows, recipe.get("measurements") or {}).values():
        strange |= flags.reshape(strange.shape)
    finite = rows.isfinite().all(1).reshape(failed.shape)
    verdict = decide(
        (~finite, Verdict.NOT_FINITE),
        (strange, Verdict.UNFAMILIAR),
        (failed, Verdict.DIVERGED),
        (predicted > RELIABLE_NMSE, Verdict.INACCURATE),
        (finite & (not has_claim and validated is None), Verdict.UNCHECKED),
    )
    predicted = predicted.where(verdict != int(Verdict.UNCHECKED), torch.nan)
    return Assessment(estimate, predicted.where(finite & ~failed, torch.inf), verdict)
