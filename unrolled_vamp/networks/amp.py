"""AMP and learned AMP."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.values import Tunable
from unrolled_vamp.denoisers.probed import as_denoiser
from unrolled_vamp.layers.amp import AMPLayer, LearnedAdjoint, amp_step
from unrolled_vamp.layers.base import State
from unrolled_vamp.networks.base import Network
from unrolled_vamp.networks.diagnosis import amp_warning
from unrolled_vamp.networks.parts import Names, Parts
from unrolled_vamp.operators.base import Problem

_PARTS = ("denoiser", "noise", "damping", "matrices")


@register
class AMP(Network):
    """Approximate message passing (Donoho, Maleki and Montanari 2009), unrolled.

    It needs no factorization and no noise variance, but it does need a matrix with independent,
    zero-mean entries. See :class:`AMPLayer` for one iteration. It maps y, shaped (*batch, M), to x̂,
    (*batch, N).

    Args:
        operator: A, as an (M, N) array, an operator or an ensemble; None to give it at each call.
        denoiser: a prior, a denoiser, or any module or function. The network works on copies.
        learn: True for the parts that keep state evolution valid ("denoiser", "noise"), or names
            from those, "damping" and "matrices" (LAMP's B).
        tied: the parts that all layers share, by the same names. Tied LAMP is ``tied="matrices"``.
        damping: the weight of each new estimate and residual; 1 is no damping.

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
        depth: int = 25,
        *,
        learn: Names = False,
        tied: Names | None = None,
        damping: float = 1.0,
    ) -> None:
        super().__init__(operator)
        denoiser = as_denoiser(denoiser)
        parts = Parts(depth, learn, tied, denoiser, _PARTS, _PARTS[:2])
        self.learn, self.tied = parts.learn, parts.tied
        self.is_complex = denoiser.is_complex
        self.stack(
            AMPLayer(*own_parts)
            for own_parts in zip(
                parts.per_layer("denoiser", denoiser),
                parts.per_layer("noise", Tunable(1.0)),
                parts.dampings(damping),
                self._adjoints(parts),
                strict=True,
            )
        )
        for layer in self.layers:
            if isinstance(layer.gain, Tunable):
                layer.gain.requires_grad_()
        self.damping = float(damping)
        if self.operator is None or "matrices" in self.learn:
            return
        if warning := amp_warning(self.operator):
            warnings.warn(warning, stacklevel=2)

    def _adjoints(self, parts: Parts) -> list[LearnedAdjoint] | list[None]:
        if "matrices" not in parts.learn:
            return [None] * parts.depth
        operator = self.operator
        if operator is None or operator.batch_shape or len(operator.input_shape) > 1:
            raise InputError('learn="matrices" needs one fixed matrix that acts on vectors.')
        return parts.per_layer("matrices", LearnedAdjoint(operator))

    def first_state(self, problem: Problem) -> State:
        operator = problem.operator
        step = operator.per_signal(amp_step(operator, problem.y))
        return AMPLayer.start(problem, step, problem.power)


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
        super().__init__(operator, denoiser, depth)
        for layer in self.layers:
            assert isinstance(layer, AMPLayer)
            layer.corrected = False
