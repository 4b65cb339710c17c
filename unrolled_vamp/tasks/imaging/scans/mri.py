"""From k-space to problems: the mask, the maps, and coils whose noise is made white."""

import math
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.arrays.variables import describe_shape
from unrolled_vamp.tasks.imaging.operators.calibration import coil_maps, fold_phase, whiten_coils
from unrolled_vamp.tasks.imaging.operators.coils import MultiCoil
from unrolled_vamp.tasks.imaging.scans.kspace import arrange_maps, check_slice, find_axes
from unrolled_vamp.tasks.imaging.scans.pieces import Piece, Scan, check_values, count_of, single


def mri_scan(kspace: np.ndarray, maps: np.ndarray | None = None) -> Scan:
    """Centred Cartesian k-space that is 0 where it was not sampled, with its axes in any order.

    The picture has the phase and the scale of ``maps``. Without them it is nearly real, and has
    the size of the coils' root sum of squares.
    """
    check_values(kspace, "The k-space")
    kspace = _complex(kspace)
    kspace = kspace.reshape(kspace.shape + (1,) * (3 - kspace.ndim))
    order = find_axes(kspace)
    if maps is not None:
        check_values(maps, "The array of maps")
        maps = arrange_maps(_complex(maps, "maps"), kspace.shape, order)
    spare = tuple(k for k, axis in enumerate(order[:-3]) if kspace.shape[axis] == 1)
    axes = tuple(axis for axis in order[:-3] if kspace.shape[axis] > 1) + tuple(order[-2:])
    kspace = kspace.transpose(order)
    if maps is None and kspace.shape[-3:-2] == (1,):
        maps = np.ones(1, np.complex64)
    maps = None if maps is None else np.broadcast_to(maps, kspace.shape).squeeze(spare)
    kspace = kspace.squeeze(spare)
    *slices, coils, height, width = kspace.shape
    stack, shape = tuple(slices), (height, width)
    peaks = {index: abs(kspace[index]).max() for index in np.ndindex(stack)}
    filled = [index for index, peak in peaks.items() if peak]
    strongest = max(filled, key=peaks.__getitem__)
    sample = single(kspace[strongest])
    check_slice(sample, None if maps is None else single(maps[strongest]))
    found = {strongest: coil_maps(sample)} if maps is None else {}  # It may refuse the scan.
    if found and not found[strongest].any():
        raise InputError("The centre of k-space shows no object, so it gives no maps. Give them.")

    def pieces() -> Iterator[Piece]:
        for index in filled:
            y = single(kspace[index])
            if maps is not None:
                sensitivities = single(maps[index])
            else:
                sensitivities = found[index] if index in found else coil_maps(y)
            if sensitivities.any():
                yield _piece(index, y, sensitivities)

    text = (
        f"{count_of(math.prod(stack), 'slice')} of {describe_shape(shape)} from "
        f"{count_of(coils, 'coil')}, {float(_mask(sample).float().mean()):.1%} sampled"
    )
    text += ", with maps from the centre of k-space" if maps is None else ""
    return Scan(stack, shape, True, len(filled), pieces(), text, axes)


def _piece(index: tuple[int, ...], y: Tensor, maps: Tensor) -> Piece:
    white = whiten_coils(y, maps)
    # The gain stays in the maps: the network does worse on a picture that it shades.
    mixed = white.maps * white.gain
    folded = fold_phase(white.kspace, mixed)
    phase = (mixed.conj() * folded).sum(0).sgn()
    operator = MultiCoil(folded, _mask(y))
    return Piece(index, white.kspace, operator, lambda x, variance: (phase * x, variance))


def _mask(y: Tensor) -> Tensor:
    return (y != 0).any(0)


def _complex(array: np.ndarray, name: str = "k-space") -> np.ndarray:
    if np.iscomplexobj(array):
        return array
    if array.shape[-1:] == (2,) and array.ndim > 2:
        return np.ascontiguousarray(array).view(np.result_type(array, np.complex64))[..., 0]
    if name == "maps":
        return array.astype(np.complex64)
    raise InputError(
        f"The k-space holds real numbers, of shape {describe_shape(array.shape)}. It must be "
        "complex, or have its real and imaginary parts along a last axis of length 2."
    )
