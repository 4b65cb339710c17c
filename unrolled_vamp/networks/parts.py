"""Which parts of a network's layers are learned, and which are shared between layers."""

import copy
from collections.abc import Collection
from typing import Any

from torch import nn

from unrolled_vamp.core.checks import check_count, check_names, check_positive
from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.values import Tunable

MAX_DEPTH = 10_000
MAX_WEIGHTS = 2**28

Names = bool | str | Collection[str]


class Parts:
    """Gives each of ``depth`` layers its own copy of a part, or one shared object if it is tied.

    ``learn=True`` means the ``default`` names and ``tied=True`` all the ``known`` ones. With
    ``tied=None``, only a denoiser that asks for it is tied.
    """

    def __init__(
        self,
        depth: int,
        learn: Names,
        tied: Names | None,
        denoiser: Denoiser,
        known: tuple[str, ...],
        default: tuple[str, ...],
    ) -> None:
        self.depth = check_count("depth", depth, high=MAX_DEPTH)
        if tied is None:
            tied = ("denoiser",) if denoiser.tied else ()
        self.learn = check_names("learn", default if learn is True else learn or (), known)
        self.tied = check_names("tied", known if tied is True else tied or (), known)

    def per_layer(self, name: str, part: nn.Module | None) -> list[Any]:
        """A copy of the part for each layer, so that training never changes the user's original."""
        if part is None:
            return [part] * self.depth
        count = 1 if name in self.tied else self.depth
        weights = count * sum(tensor.numel() for tensor in (*part.parameters(), *part.buffers()))
        if weights > MAX_WEIGHTS:
            raise InputError(
                f"{count} copies of the {name} hold {weights:,} numbers; the limit is "
                f"{MAX_WEIGHTS:,}. Lower the depth, or pass tied={name!r}."
            )
        copies = [copy.deepcopy(part).requires_grad_(name in self.learn) for _ in range(count)]
        return copies * (self.depth // count)

    def dampings(self, damping: float) -> list[Tunable] | list[None]:
        """Each layer's damping, or None where there is none and none can be learned."""
        weight = check_positive("damping", damping, high=1.0)
        if weight == 1 and "damping" not in self.learn:
            return [None] * self.depth
        return self.per_layer("damping", Tunable(weight))
