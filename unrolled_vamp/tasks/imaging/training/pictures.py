"""Training on a folder of pictures or scans."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import normal_like
from unrolled_vamp.io.pictures import list_pictures
from unrolled_vamp.networks.base import Network
from unrolled_vamp.tasks.imaging.training.collages import Collages
from unrolled_vamp.tasks.imaging.training.folders import SOURCE_SUFFIXES, read_tiles
from unrolled_vamp.tasks.imaging.training.problems import RandomProblems
from unrolled_vamp.training.data import Batch, Data

Family = Literal["scrambled", "blocks", "fourier", "blur", "pixels", "mri", "ct"]
# How often each family is drawn by default, relative to the others.
_MIX: dict[Family, float] = dict.fromkeys(get_args(Family), 1.5) | {"blocks": 2.5, "mri": 2}


class PictureData(Data):
    """Patches of the pictures in a folder, each batch under a new operator and noise.

    Attributes:
        folder: The pictures to train on, in any format that `read_picture` takes; or files of
            real or complex arrays, in any units. Their axes are BART's in a ``.cfl``, and otherwise
            (H, W) or (slices, H, W), with any three colours just before H or after W.
        axes: The names of the arrays' axes, such as "y,x,slice", if they lie in another order.
        validation_folder: The pictures that pick the best model; by default every fifth of
            ``folder``, which is then kept out of training.
        size: The side of a patch.
        collaged: The share of patches that get occluding shapes, which helps if pictures are few.
        phased: The share of patches that look like one part of a complex scan, with a smooth phase.
        uneven: The share of batches whose noise differs from one measurement to the next.
        operators: The families of operators and how often each is drawn. Without any, batches hold
            only patches, for a denoising loss.
        validation_size: Patches for each validation operator.
    """

    kind = "pictures"
    folder: Path
    axes: str | None = None
    validation_folder: Path | None = None
    size: int = Field(default=132, ge=16, le=512)
    collaged: float = Field(default=0.0, ge=0, le=1)
    phased: float = Field(default=0.0, ge=0, le=1)
    uneven: float = Field(default=0.0, ge=0, le=1)
    operators: dict[Family, PositiveFloat] = Field(default=_MIX)
    validation_size: int = Field(default=8, ge=1, le=1024)

    @functools.cached_property
    def _tiles(self) -> dict[str, Tensor]:
        """The tiles for "training" and for "validation", which come from different files."""
        paths = list_pictures(self.folder, SOURCE_SUFFIXES)
        other = self.validation_folder
        held = paths[::5] if other is None else list_pictures(other, SOURCE_SUFFIXES)
        paths = [path for path in paths if path not in held]
        if not paths:
            raise InputError(f"{self.folder} needs two files or more: one is kept to validate.")
        return {"training": read_tiles(paths, self.axes), "validation": read_tiles(held, self.axes)}

    def _patches(self, part: str, network: Network, generator: torch.Generator) -> Collages:
        """A freshly seeded source of patches from one part's tiles, on the network's device."""
        self._tiles[part] = self._tiles[part].to(next(network.parameters()).device)
        return Collages(
            self._tiles[part], self.size, int(torch.randint(2**62, (), generator=generator))
        )

    def draw(self, network: Network, count: int, generator: torch.Generator) -> Batch:
        x = self._patches("training", network, generator).draw(count, self.collaged, self.phased)
        families, weights = list(self.operators), torch.tensor(list(self.operators.values()))
        family = families[weights.multinomial(1, generator=generator)] if families else None
        return self._measure(x, family, generator)

    def validation(self, network: Network, generator: torch.Generator) -> list[Batch]:
        patches = self._patches("validation", network, generator)
        families: Sequence[Family | None] = 2 * list(self.operators) or [None]
        return [
            self._measure(patches.draw(self.validation_size, collaged=0), family, generator)
            for family in families
        ]

    def _measure(self, x: Tensor, family: Family | None, generator: torch.Generator) -> Batch:
        """The patches and their noisy measurements, under a random operator of this family."""
        if family is None:
            return Batch(x, x)
        problems = RandomProblems(self.size, generator, real=not x.is_complex())
        operator = getattr(problems, family)().to(x.device)
        variances = problems.noise_variances(family, len(x)).to(x.device)
        x = problems.pictures_for(x, family, operator)
        # Weights cost blocks their exact solve, and then a run takes about 20 times as long.
        if torch.rand((), generator=generator) < self.uneven and family != "blocks":
            operator = problems.uneven(operator)
        y = operator(x)
        noise = normal_like(y, generator)
        noise = variances.sqrt().reshape(-1, *(1,) * (y.ndim - 1)) * noise
        return Batch(x, y + noise, operator, variances)
