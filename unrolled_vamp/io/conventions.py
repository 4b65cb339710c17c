"""How instruments' files name their arrays and order their axes.

An array's axes come from the user, from the file's format, or else from one standard order. The
values in the array never change them. They can only contradict them, through :meth:`Axes.doubt`.
"""

import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import h5py
import numpy as np

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.arrays import split_spec
from unrolled_vamp.io.arrays.variables import describe_shape

# What each kind of array is usually called, in a file that holds several. The first match is used.
USUAL_NAMES = {
    "mri": ("kspace", "k_space", "ksp", "kdata", "data", "y"),
    "ct": ("sinogram", "sino", "projections", "counts", "data", "y"),
    "blur": ("blurred", "photo", "y"),
    "noise": ("noisy", "photo", "y"),
    "readings": ("measurements", "readings", "y"),
    "weights": ("weights",),
    "maps": ("maps", "sens", "smaps", "mps", "sensitivities"),
    "angles": ("angles", "theta", "rotation_angle"),
    "white": ("data_white", "white", "flat", "flats", "blank"),
    "dark": ("data_dark", "dark", "darks"),
    "source_distance": ("source_distance",),
    "kernel": ("kernel", "psf"),
    "matrix": ("patterns", "matrix", "a", "phi"),
    "pictures": ("reconstruction_esc", "reconstruction_rss", "reference", "images", "image", "x"),
}

# The standard order of one slice's axes. The first of three is optional, and any number of axes
# named "slice" may come before them.
KSPACE, SINOGRAM, PICTURE = ("coil", "y", "x"), ("angle", "detector"), ("colour", "y", "x")
# Other spellings of axes. A sinogram's are Data Exchange's, in which y counts the detector's rows.
_SYNONYMS: dict[Sequence[str], dict[str, str]] = {
    SINOGRAM: {"theta": "angle", "view": "angle", "y": "slice", "x": "detector"},
    PICTURE: {"color": "colour"},
}


class Axes(NamedTuple):
    """The name and the length of each axis of an array. An axis of length 1 is named "slice".

    >>> axes = Axes(["y", "x", "slice"], (32, 24, 5))
    >>> axes.arrange(np.zeros(axes.shape), KSPACE).shape
    (5, 1, 32, 24)
    """

    names: list[str]
    shape: tuple[int, ...]
    are_given: bool = False
    """Whether the user named them, as opposed to a format or the standard order."""

    def positions(self, order: Sequence[str]) -> list[int]:
        """Where the slices lie, and then the axes in ``order``. Those of length 1 are left out."""
        long = [axis for axis, length in enumerate(self.shape) if length > 1]
        ranks = {name: rank for rank, name in enumerate(order)}
        return sorted(long, key=lambda axis: ranks.get(self.names[axis], -1))

    def arrange(self, array: np.ndarray, order: Sequence[str]) -> np.ndarray:
        """A view shaped (*slices, *order), in which an axis that the array lacks has length 1."""
        positions = self.positions(order)
        lengths = dict(zip(self.names, self.shape, strict=True))
        slices = [self.shape[axis] for axis in positions if self.names[axis] not in order]
        moved = np.moveaxis(array, positions, range(len(positions)))
        return moved.reshape(*slices, *(lengths.get(name, 1) for name in order))

    def spell(self, names: Sequence[str]) -> str:
        """The value of ``--axes`` that gives the array's axes these names."""
        return ",".join(name for name, n in zip(names, self.shape, strict=True) if n > 1)

    def doubt(self, problem: str) -> None:
        """Refuse a layout that the data contradict. If the user named it, only warn."""
        if not self.are_given:
            raise InputError(f"{self}, but {problem}")
        warnings.warn(f"{self}, but {problem}", stacklevel=2)

    def __str__(self) -> str:
        return f"The {describe_shape(self.shape)} array is read as ({self.spell(self.names)})"


def name_axes(
    spec: str, shape: tuple[int, ...], order: Sequence[str], given: str | None = None
) -> Axes:
    """The axes of the array of this shape in the file ``spec``.

    ``order`` says what the array is: ``KSPACE``, ``SINOGRAM`` or ``PICTURE``. ``given`` is the text
    of ``--axes``, which names either every axis or every axis that is longer than 1. Without it,
    the file's format decides.

    >>> name_axes("k.npy", (32, 24, 1, 4), KSPACE, "y,x,coil").names
    ['y', 'x', 'slice', 'coil']
    """
    long = [axis for axis, length in enumerate(shape) if length > 1]
    words = given.lower().replace(",", " ").split() if given else _by_format(spec, shape, order)
    names = [_SYNONYMS.get(order, {}).get(word, word) for word in words]
    names = [names[axis] for axis in long] if len(names) == len(shape) else names
    if (
        len(names) != len(long)
        or (given and not set(names) <= {"slice", *order})
        or not set(names) >= set(order[-2:])
        or max(map(names.count, order)) > 1
    ):
        raise InputError(
            f"The axes ({','.join(words)}) do not fit {spec}, of shape {describe_shape(shape)}. "
            f"{'Cartesian k-space' if order == KSPACE else 'It'} needs two axes named {order[-2]} "
            f"and {order[-1]}. Name every axis in --axes, from: slice, {', '.join(order)}."
        )
    named = dict(zip(long, names, strict=True))
    return Axes([named.get(axis, "slice") for axis in range(len(shape))], shape, bool(given))


def _by_format(spec: str, shape: tuple[int, ...], order: Sequence[str]) -> list[str]:
    """The axes' names by the convention of the file's format, or else in the standard order."""
    path, dataset = split_spec(spec)
    if path.suffix.lower() == ".cfl" and order != SINOGRAM:
        # BART's dimensions 0 to 2 are the readout and two phase encodings, and 3 is the coils'.
        spatial, others = iter("yxz"), {3: "coil"} if order == KSPACE else {}
        return [
            next(spatial) if axis < 3 and length > 1 else others.get(axis, "slice")
            for axis, length in enumerate(shape)
        ]
    if len(shape) == 3 and h5py.is_hdf5(path):
        with h5py.File(path) as file:
            if order == KSPACE and {"ismrmrd_header", "reconstruction_esc"} & set(file):
                return ["slice", "y", "x"]  # fastMRI's files from one coil.
            if order == SINOGRAM and re.match(r"/?(exchange|entry)", dataset or ""):
                # Data Exchange and NeXus hold one projection after another. Data Exchange states
                # any other order in this attribute.
                stated = np.ravel(file[dataset].attrs.get("axes", "theta:y:x")).astype(str)
                return ":".join(stated).split(":")
    lengths = [length for length in shape if length > 1]
    if order == PICTURE and lengths[2:][-1:] == [3]:
        order = ("y", "x", "colour")
    elif (lengths[-3:-2] != [3]) if order == PICTURE else (shape[-3:-2] == (1,)):
        order = order[-2:]  # The pictures are grey, or there is one coil.
    return [*["slice"] * len(lengths), *order][len(order) :]
