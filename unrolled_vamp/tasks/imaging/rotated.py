"""A picture denoiser that sees its input mirrored or rotated."""

from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.messages import Message
from unrolled_vamp.denoisers.probed import ProbedDenoiser
from unrolled_vamp.tasks.imaging.unet import UNetDenoiser

# The axes to flip, and whether to transpose. Neighbours in the list differ as much as they can.
_SYMMETRIES = [
    ((), False),
    ((-2, -1), True),
    ((-1,), False),
    ((-2,), True),
    ((-2, -1), False),
    ((), True),
    ((-2,), False),
    ((-1,), True),
]


class Rotated(ProbedDenoiser):
    """T⁻¹ g(T r), for the ``index``-th of the square's eight symmetries T. It shares g's weights.

    A CNN errs differently in each orientation, so layers that take turns can average that away.
    """

    def __init__(self, denoiser: ProbedDenoiser, index: int) -> None:
        Denoiser.__init__(self)  # Without a probe of its own to store.
        self.upright, self.step = denoiser, denoiser.step
        self.flips, self.transposes = _SYMMETRIES[index % len(_SYMMETRIES)]

    def probe(self, message: Message) -> Tensor:
        return self.upright.probe(message)

    def mean_and_variance(self, message: Message) -> tuple[Tensor, Tensor | None]:
        mean, variance = self.upright.mean_and_variance(self._turn(message))
        return self._turn_back(mean), None if variance is None else self._turn_back(variance)

    def denoise(self, message: Message) -> Tensor:
        return self._turn_back(self.upright.denoise(self._turn(message)))

    def _turn(self, message: Message) -> Message:
        fields = (field.flip(self.flips) if self.flips else field for field in message[:2])
        value, variance = (field.mT if self.transposes else field for field in fields)
        return Message(value, variance, message.groups)

    def _turn_back(self, field: Tensor) -> Tensor:
        field = field.mT if self.transposes else field
        return field.flip(self.flips) if self.flips else field


class SelfEnsemble(Rotated):
    """The mean of two views, half a turn and one pixel apart. g must give its own variance."""

    def mean_and_variance(self, message: Message) -> tuple[Tensor, Tensor]:
        r, variance, groups = message
        views = (_shifted(field.expand(r.shape)) for field in (r, variance))
        first: Any = super().mean_and_variance(message)
        second: Any = super().mean_and_variance(Message(next(views), next(views), groups))
        back = [field.flip(-2, -1)[..., 1:, 1:] for field in second]
        return (first[0] + back[0]) / 2, (first[1] + back[1]) / 2


def layer_views(denoiser: Denoiser, index: int, is_learned: bool) -> tuple[Denoiser, Denoiser]:
    """The denoiser as layer ``index`` uses it: on a whole picture, and under blocks."""
    if not (isinstance(denoiser, ProbedDenoiser) and denoiser.for_pictures):
        return denoiser, denoiser
    view = Rotated(denoiser, index) if index else denoiser
    has_variance = isinstance(denoiser, UNetDenoiser) and denoiser.variance_output
    return view, SelfEnsemble(denoiser, index) if is_learned and has_variance else view


def _shifted(field: Tensor) -> Tensor:
    for axis in (-2, -1):
        field = torch.cat([field.narrow(axis, 0, 1), field], axis)
    return field.flip(-2, -1)
