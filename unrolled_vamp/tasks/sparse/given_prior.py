"""``reconstruct`` under a prior that is given as an object, by a self-tuning network."""

from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.evaluation.assessment import assess_run
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.convert import as_matrix
from unrolled_vamp.tasks.sparse.design import ColumnGroups, as_equations

# Enough layers for damped self-tuning to converge on well-mixed matrices. Chosen by experiment.
_DEPTH = 40
# A network need not form its operator. Up to this size it is formed, to find undetermined columns.
_MAX_INSPECTED_ENTRIES = 2**24


def tuned_network(A: Any, prior: Denoiser, likelihood: Likelihood | None) -> VAMP:
    """Self-tuning VAMP under this prior. A learned prior chooses its own depth."""
    depth = None if hasattr(prior, "depth") else _DEPTH
    return VAMP(A, prior, depth=depth, likelihood=likelihood, self_tuning=True)


def find_undetermined(operator: Operator) -> Tensor | None:
    """Which columns are zero or parallel to another, if there is one matrix and it is small."""
    if operator.batch_shape or operator.rows * operator.columns > _MAX_INSPECTED_ENTRIES:
        return None
    return ColumnGroups(as_equations(as_matrix(operator), operator)).undetermined


def network_fields(
    network: VAMP, y: Tensor, noise_variance: float | None, undetermined: Tensor | None
) -> dict[str, Tensor]:
    """The fields of a ``Recovery`` that differ from signal to signal, by name.

    A scalar prior is fitted to each signal, and its denoiser's input r₁ is x plus Gaussian noise
    of variance t₁. That does not hold for the ``undetermined`` entries, nor under a learned prior,
    which gives no inclusions either. Whatever is not known is NaN.
    """
    problem = network.make_problem(y, noise_variance=noise_variance)
    run = network.run(problem._replace(noise_is_known=noise_variance is not None))
    result, noisy = assess_run(network, run), run.state.noisy
    fields = vars(result) | {"iterations": torch.full_like(result.verdict, network.depth)}
    if run.state.tuned is None or run.state.tuned.prior is None:
        unknown = torch.full_like(result.variance, torch.nan)
        return fields | {
            "inclusion": unknown,
            "unbiased": unknown * result.estimate,
            "standard_error": unknown,
        }
    is_unknown = torch.zeros_like(result.variance, dtype=torch.bool)
    if undetermined is not None:
        is_unknown |= undetermined.view(problem.operator.input_shape)
    return fields | {
        "variance": torch.where(is_unknown, torch.nan, result.variance),
        "inclusion": torch.where(is_unknown, torch.nan, run.state.tuned.prior.inclusion(noisy)),
        "unbiased": noisy.value,
        "standard_error": torch.where(is_unknown, torch.inf, noisy.variance.sqrt()),
    }
