"""An array's axes follow from its file's format and its shape. No value is read."""

import h5py
import numpy as np
import pytest

from unrolled_vamp import InputError
from unrolled_vamp.io.conventions import KSPACE, PICTURE, SINOGRAM, name_axes


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.npy", "a.cfl"):
        (tmp_path / name).touch()
    with h5py.File("fastmri.h5", "w") as file:
        file["ismrmrd_header"] = "<ismrmrdHeader/>"
    with h5py.File("a.h5", "w") as file:
        for name in ("exchange/data", "exchange_1/data", "entry/data/data", "sinogram"):
            file[name] = 0
        file["exchange_1/data"].attrs["axes"] = np.bytes_("y:theta:x")


@pytest.mark.parametrize(
    ("spec", "shape", "order", "given", "expected"),
    [
        ("a.npy", (4, 32, 24), KSPACE, None, "coil,y,x"),
        ("a.npy", (6, 1, 32, 24), KSPACE, None, "slice,y,x"),
        ("a.npy", (2, 6, 4, 32, 24), KSPACE, None, "slice,slice,coil,y,x"),
        ("a.npy", (32, 24, 1, 4), KSPACE, "Y, X, coil", "y,x,coil"),
        ("a.npy", (32, 24, 1, 4), KSPACE, "x,y,coil,slice", "x,y,slice"),
        ("a.cfl", (1, 32, 24, 4, *[1] * 9, 6), KSPACE, None, "y,x,coil,slice"),
        ("a.cfl", (32, 24, *[1] * 11, 6), KSPACE, None, "y,x,slice"),
        ("a.cfl", (32, 24, 8, 4), KSPACE, None, "y,x,z,coil"),
        ("fastmri.h5:kspace", (6, 32, 24), KSPACE, None, "slice,y,x"),
        ("fastmri.h5:kspace", (6, 4, 32, 24), KSPACE, None, "slice,coil,y,x"),
        ("a.h5:sinogram", (9, 9, 9), SINOGRAM, None, "slice,angle,detector"),
        ("a.h5:exchange/data", (9, 9, 9), SINOGRAM, None, "angle,slice,detector"),
        ("a.h5:/entry/data/data", (9, 1, 9), SINOGRAM, None, "angle,detector"),
        ("a.h5:exchange_1/data", (9, 9, 9), SINOGRAM, None, "slice,angle,detector"),
        ("a.npy", (3, 32, 24), PICTURE, None, "colour,y,x"),
        ("a.npy", (5, 32, 24, 3), PICTURE, None, "slice,y,x,colour"),
        ("a.npy", (5, 32, 24, 1), PICTURE, None, "slice,y,x"),
        ("a.npy", (3, 32, 24), PICTURE, "slice,y,x", "slice,y,x"),
    ],
)
def test_axes_come_from_the_user_the_format_or_the_standard_order(
    spec, shape, order, given, expected
):
    axes = name_axes(spec, shape, order, given)
    assert axes.spell(axes.names) == expected


@pytest.mark.parametrize("given", ["y,x", "y,y,x", "echo,y,x", "slice,coil,x", "slice,coil,y,x"])
def test_names_that_do_not_fit_are_refused(given):
    with pytest.raises(InputError, match="Name every axis in --axes, from: slice, coil, y, x"):
        name_axes("a.npy", (4, 32, 24), KSPACE, given)
