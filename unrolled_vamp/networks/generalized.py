"""VAMP for measurements that pass through a likelihood."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.registry import register
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.networks.vamp import VAMP


@register
class GeneralizedVAMP(VAMP):
    """``VAMP`` with a ``likelihood``, 20 layers by default (Schniter, Rangan and Fletcher 2016).

    >>> import torch
    >>> from unrolled_vamp import BernoulliGaussian, IIDGaussian, Sign
    >>> prior = BernoulliGaussian(density=0.1)
    >>> net = GeneralizedVAMP(IIDGaussian(400, 100), prior, Sign())
    >>> x = prior.sample(100, generator=0)
    >>> bool(torch.cosine_similarity(net(net.operator(x) > 0), x, dim=0) > 0.99)
    True
    """

    def __init__(
        self,
        operator: Any,
        denoiser: Denoiser | Callable[..., Tensor],
        likelihood: Likelihood,
        depth: int | None = None,
        **options: Any,
    ) -> None:
        if likelihood is None:
            raise InputError("GeneralizedVAMP needs a likelihood. For Gaussian noise, use VAMP.")
        depth = max(20, getattr(likelihood, "depth", 0)) if depth is None else depth
        super().__init__(operator, denoiser, depth=depth, likelihood=likelihood, **options)

    def config(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in inspect.signature(VAMP).parameters}
