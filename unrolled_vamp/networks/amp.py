"""AMP and learned AMP."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, Self

from torch import Tensor

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import TensorLike
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.denoisers.probed import as_denoiser
from unrolled_vamp.layers.amp import THIN_DAMPING, AMPLayer, LearnedAdjoint
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.entry_variances import cavity
from unrolled_vamp.layers.solver import Solution
from unrolled_vamp.networks.base import Network
from unrolled_vamp.networks.diagnosis import amp_warning
from unrolled_vamp.networks.error_estimate import ErrorEstimate
from unrolled_vamp.networks.parts import Names, Parts
from unrolled_vamp.operators.base import Operator, Problem

_PARTS = ("denoiser", "noise", "damping", "matrices")
# A sparse matrix's damped run settles within this many layers, and so does the wave that crosses a
# coupled matrix of some tens of blocks.
_UNEVEN_DEPTH = 200


@register
class AMP(Network):
    """Approximate message passing (Donoho, Maleki and Montanari 2009), unrolled.

    It needs no factorization and no noise variance, but it does need a matrix with independent,
    zero-mean entries. Their variances may differ, as in a sparse or a spatially coupled matrix. See
    :class:`AMPLayer` for one iteration. It maps y, shaped (*batch, M), to x̂, (*batch, N).

    Args:
        operator: A, as an (M, N) array, an operator or an ensemble; None to give it at each call.
        denoiser: a prior, a denoiser, or any module or function. The network works on copies.
        depth: 25, or 200 if each entry gets a variance under the network's own matrix.
        learn: True for the parts that keep state evolution valid ("denoiser", "noise"), or names
            from those, "damping" and "matrices" (LAMP's B).
        tied: the parts that all layers share, by the same names. Tied LAMP is ``tied="matrices"``.
        damping: the weight of each new estimate and residual. By default it is 1, which is none,
            or 0.5 under a matrix with only a few non-zeros in a column.
        balance: where the matrix's squared entries are uneven, give each entry a variance of its
            own. That takes a denoiser that acts entry by entry, and no learned matrices. False is
            the textbook algorithm on any matrix.

    >>> import torch
    >>> from unrolled_vamp import BernoulliGaussian, IIDGaussian, SoftThreshold
    >>> net = AMP(IIDGaussian(250, 500), SoftThreshold(1.14), depth=50)
    >>> x = BernoulliGaussian(density=0.05).sample((4, 500), generator=0)
    >>> torch.allclose(net(net.operator(x)), x, atol=1e-3)
    True
    """

    solves = False

    def __init__(
        self,
        operator: Any,
        denoiser: Denoiser | Callable[..., Tensor],
        depth: int | None = None,
        *,
        learn: Names = False,
        tied: Names | None = None,
        damping: float | None = None,
        balance: bool = True,
    ) -> None:
        super().__init__(operator)
        denoiser = as_denoiser(denoiser)
        learns_matrices = "matrices" in Parts(1, learn, (), denoiser, _PARTS, ()).learn
        self.balance = bool(balance) and denoiser.takes_entry_variances and not learns_matrices
        squares = self.operator and self.squares_of(self.operator)
        if depth is None:
            depth = _UNEVEN_DEPTH if squares else 25
        parts = Parts(depth, learn, tied, denoiser, _PARTS, _PARTS[:2])
        usual_damping = THIN_DAMPING if squares and squares.is_thin else 1.0
        self.learn, self.tied = parts.learn, parts.tied
        self.is_complex = denoiser.is_complex
        self.stack(
            AMPLayer(*own_parts)
            for own_parts in zip(
                parts.per_layer("denoiser", denoiser),
                parts.per_layer("noise", Tunable(1.0)),
                parts.dampings(usual_damping if damping is None else damping),
                self._adjoints(parts),
                strict=True,
            )
        )
        for layer in self.layers:
            if isinstance(layer.gain, Tunable):
                layer.gain.requires_grad_()
        self.damping = None if damping is None else float(damping)
        if self.operator is None or learns_matrices:
            return
        if warning := amp_warning(self.operator, squares is not None):
            warnings.warn(warning, stacklevel=2)

    def _adjoints(self, parts: Parts) -> list[LearnedAdjoint] | list[None]:
        if "matrices" not in parts.learn:
            return [None] * parts.depth
        operator = self.operator
        if operator is None or operator.batch_shape or len(operator.input_shape) > 1:
            raise InputError('learn="matrices" needs one fixed matrix that acts on vectors.')
        return parts.per_layer("matrices", LearnedAdjoint(operator))

    def squares_of(self, operator: Operator) -> Operator | None:
        """|A|², if the network gives each entry a variance under this operator."""
        return operator.squared() if self.balance else None

    def for_operator(self, operator: Any, noise_variance: float | None = None) -> Self:
        fixed = super().for_operator(operator, noise_variance)
        fixed.squares_of(fixed.operator_for(None))  # A traced call could not read the entries.
        return fixed

    def problem_for(
        self, y: Tensor, operator: Operator, noise_variance: TensorLike | None
    ) -> Problem:
        # A shrinker errs more than its derivative says, and a fitted σ² makes up for that.
        is_given = noise_variance is not None or self.noise_variance is not None
        problem = super().problem_for(y, operator, noise_variance)
        return problem._replace(noise_is_known=is_given and self.denoiser.is_posterior_mean)

    def error_estimate(self, run: Solution) -> ErrorEstimate | None:
        state = run.state._replace(noisy=cavity(run.state))
        return super().error_estimate(run._replace(state=state))

    def first_state(self, problem: Problem) -> State:
        squares = self.squares_of(problem.operator)
        return AMPLayer.start_with(squares, problem, damps=self.damping is None)


@register
class UncorrectedAMP(AMP):
    """AMP without its Onsager term: x ← g(x + Aᴴ z, ‖z‖²/M) with z = y − A x.

    On one matrix its error is correlated with A, and it stalls or diverges. On a fresh matrix at
    each step it follows AMP's state evolution: see ``theory.fresh_matrix_estimates``.

    >>> from unrolled_vamp import BernoulliGaussian, IIDGaussian
    >>> prior = BernoulliGaussian(0.1)
    >>> net, x = UncorrectedAMP(IIDGaussian(250, 500), prior), prior.sample(500, generator=0)
    >>> bool(net.trace(net.operator(x)).diverged[-1])
    True
    """

    def __init__(
        self, operator: Any, denoiser: Denoiser | Callable[..., Tensor], depth: int = 25
    ) -> None:
        super().__init__(operator, denoiser, depth, balance=False)
        for layer in self.layers:
            assert isinstance(layer, AMPLayer)
            layer.corrected = False
