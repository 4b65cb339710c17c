"""Several sparse vectors with one support."""

from collections.abc import Sequence

import torch
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import seeded
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.priors.bernoulli_gaussian import BernoulliGaussian
from unrolled_vamp.priors.inclusion import check_two_axes, inclusion


@register
class JointlySparse(BernoulliGaussian):
    """Signals (L, N) whose columns are zero, or else N(0, v I) with probability ``density``.

    The L entries of a column pool their evidence on whether it is active. Use it with
    :class:`MultipleVectors`, which makes the last two axes one signal. Either parameter may have
    N values, such as each device's activity or path loss.

    >>> from unrolled_vamp import Groups
    >>> r = torch.tensor([[0.1, 1.0], [-0.1, 0.1]])
    >>> JointlySparse(0.1).activity(Message(r, torch.full((1, 1), 0.01), Groups(2))).round()
    tensor([0., 1.])
    """

    separable = False
    joint = True
    forward = Prior.forward  # The faster formula of BernoulliGaussian needs independent entries.

    def check_shape(self, shape: tuple[int, ...]) -> None:
        check_two_axes(len(shape))
        super().check_shape(shape)

    def inclusion(self, message: Message) -> Tensor:
        return self.activity(message).unsqueeze(-2)

    def activity(self, message: Message) -> Tensor:
        """P(column is not zero | r) for each column, shaped (*batch, N)."""
        r = message.value
        active, _ = inclusion(message, self.odds.like(r).log(), self.variance.like(r), joint=True)
        return active.squeeze(-2)

    @torch.no_grad()
    def sample(
        self,
        shape: int | Sequence[int],
        generator: torch.Generator | int | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        """Draw signals of ``shape`` = (*batch, L, N) on the CPU."""
        if isinstance(shape, int) or len(shape) < 2:
            raise InputError(f"Jointly sparse signals have shape (*batch, L, N), not {shape}.")
        generator = seeded(generator, "signals")
        values = torch.randn(tuple(shape), generator=generator, dtype=dtype)
        uniform = torch.rand((*shape[:-2], 1, shape[-1]), generator=generator)
        return self.transform(uniform, values)

    def transform(self, uniform: Tensor, normal: Tensor) -> Tensor:
        active = uniform[..., :1, :] < self.density.detach().to(uniform)
        return normal * active * self.variance.value.detach().sqrt().to(normal.real)
