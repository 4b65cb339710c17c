"""Recover x from A, y and a prior, at a noise level that nobody knows."""

from typing import Any

import torch

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.tensors import TensorLike
from unrolled_vamp.evaluation.assessment import assess_run
from unrolled_vamp.evaluation.result import Recovery
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.networks.vamp import VAMP


@torch.no_grad()
def recover(
    A: Any,
    y: TensorLike,
    prior: Denoiser,
    noise_variance: float | None,
    likelihood: Likelihood | None,
) -> Recovery:
    """Self-tuning VAMP under this prior. The intervals are its posterior's, around the estimate."""
    depth = None if hasattr(prior, "depth") else 40
    net = VAMP(A, prior, noise_variance, depth, likelihood=likelihood, self_tuning=True)
    run = net.run(net.to(getattr(y, "device", "cpu")).make_problem(y))
    result = assess_run(net, run)
    return Recovery(
        **vars(result),
        iterations=torch.full_like(result.verdict, net.depth),
        inclusion=torch.ones_like(result.variance),
        unbiased=result.estimate,
        standard_error=result.variance.sqrt(),
        undetermined=result.verdict.new_zeros(run.problem.operator.columns, dtype=torch.bool),
    )
