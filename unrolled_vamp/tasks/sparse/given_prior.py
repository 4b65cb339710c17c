"""``reconstruct`` under a prior that is given as an object, by a self-tuning network."""

from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.evaluation.assessment import assess_run
from unrolled_vamp.evaluation.result import Recovery
from unrolled_vamp.evaluation.weighting import network_estimator
from unrolled_vamp.io.checkpoint import load
from unrolled_vamp.layers.solver import Solution
from unrolled_vamp.likelihoods.additive import OUTLIERS_GUESS, Outliers
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.convert import as_matrix
from unrolled_vamp.operators.multiple import MultipleVectors
from unrolled_vamp.tasks.sparse.design import ColumnGroups, as_equations

# Enough layers for damped self-tuning to converge on well-mixed matrices. Chosen by experiment.
_DEPTH = 40
# A network need not form its operator. Up to this size it is formed, to find undetermined columns.
_MAX_INSPECTED_ENTRIES = 2**24


class GivenPrior:
    """Self-tuning VAMP under this prior. It takes the arguments of :class:`Reconstructor`."""

    def __init__(
        self,
        A: Any,
        prior: Denoiser,
        likelihood: Likelihood | None,
        device: torch.device | str | None,
    ) -> None:
        depth = None if hasattr(prior, "depth") else _DEPTH  # A learned prior chooses its own.
        has_axes = len(getattr(A, "input_shape", ())) > 1 and not isinstance(A, MultipleVectors)
        if has_axes and getattr(prior, "for_pictures", False) and likelihood is None:
            shipped: Any = load("image")  # Plain VAMP would collapse under masks and blurs.
            self.network = shipped.with_denoiser(prior).for_operator(A)
        else:
            self.network = VAMP(A, prior, depth=depth, likelihood=likelihood, self_tuning=True)
        self.operator = self.network.to(device).operator_for(None)
        self.undetermined = find_undetermined(self.operator)
        self.estimator = network_estimator(self.network, self.operator)
        if prior.separable and likelihood is None:
            # Told too much noise, a fitted prior would widen and take the outliers for signal.
            outliers = Outliers(*OUTLIERS_GUESS)
            robust = VAMP(self.operator, prior, depth=depth, likelihood=outliers, self_tuning=True)
            self.estimator = lambda y, w, _: (
                robust.run(
                    robust.make_problem(y.to(self.operator.device), weights=w)
                ).state.estimate
            )

    def recover(self, y: Tensor, weights: Tensor | None, noise_variance: float | None) -> Recovery:
        """The result, on y's device."""
        network, device = self.network, self.operator.device
        problem = network.make_problem(y.to(device), None, noise_variance, weights=weights)
        run = network.run(problem._replace(noise_is_known=noise_variance is not None))
        fields: Any = _fields(network, run, self.undetermined)
        fields = {name: field.to(y.device) for name, field in fields.items()}
        undetermined = None if self.undetermined is None else self.undetermined.to(y.device)
        return Recovery(**fields, undetermined=undetermined)


def find_undetermined(operator: Operator) -> Tensor | None:
    """Which columns are zero or parallel to another, if there is one matrix and it is small."""
    if operator.batch_shape or operator.rows * operator.columns > _MAX_INSPECTED_ENTRIES:
        return None
    return ColumnGroups(as_equations(as_matrix(operator), operator)).undetermined


def _fields(network: VAMP, run: Solution, undetermined: Tensor | None) -> dict[str, Tensor]:
    """The fields of a ``Recovery`` that differ from signal to signal, by name.

    A scalar prior is fitted to each signal, and its denoiser's input r₁ is x plus Gaussian noise
    of variance t₁. That does not hold for the ``undetermined`` entries, nor under a learned prior,
    which gives no inclusions either. Whatever is not known is NaN.
    """
    result, noisy = assess_run(network, run), run.state.noisy
    fields = vars(result) | {"iterations": torch.full_like(result.verdict, network.depth)}
    prior: Any = (run.state.tuned and run.state.tuned.prior) or network.denoiser
    if not hasattr(prior, "inclusion"):
        unknown = torch.full_like(result.variance, torch.nan)
        return fields | {
            "inclusion": unknown,
            "unbiased": unknown * result.estimate,
            "standard_error": unknown,
        }
    is_unknown = torch.zeros_like(result.variance, dtype=torch.bool)
    if undetermined is not None:
        is_unknown |= undetermined.view(run.problem.operator.input_shape)
    return fields | {
        "variance": torch.where(is_unknown, torch.nan, result.variance),
        "inclusion": torch.where(is_unknown, torch.nan, prior.inclusion(noisy)),
        "unbiased": noisy.value,
        "standard_error": torch.where(is_unknown, torch.inf, noisy.variance.sqrt()),
    }
