"""HDF5 files as instruments write them: with links, virtual datasets and plug-in filters."""

import os
import shutil
from pathlib import Path, PureWindowsPath

import h5py
import numpy as np
import pytest

from unrolled_vamp import InputError
from unrolled_vamp.io import arrays
from unrolled_vamp.io.arrays import find_array, hdf5, read_array, variables

VALUES = np.arange(24.0).reshape(2, 3, 4)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()


def write(name, members):
    with h5py.File(name, "w") as file:
        file.update(members)


def refusal(spec):
    with pytest.raises(InputError) as caught:
        read_array(spec)
    assert "damaged" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("name", ["scan.nxs", "scan.NX", "scan.cxi", "scan"])
def test_a_dataset_is_one_array_under_all_of_its_names(name):
    with h5py.File(name, "w") as file:
        file["entry/instrument/detector/data"] = VALUES
        file["entry/hard/data"] = file["entry/instrument/detector/data"]
        file["entry/soft/data"] = h5py.SoftLink("/entry/hard/data")
        file["alias"] = h5py.SoftLink("/entry/instrument")
        file["entry/instrument/up"] = file["entry"]
    for group in ("entry/hard", "/entry/soft", "alias/detector", "entry/instrument/up/hard"):
        np.testing.assert_array_equal(read_array(f"{name}:{group}/data"), VALUES)
    np.testing.assert_array_equal(read_array(name), VALUES)
    np.testing.assert_array_equal(read_array(find_array(name, ["data"])), VALUES)


@pytest.mark.parametrize("map_above", [0, 2**20])
def test_links_to_other_files_are_followed(map_above, monkeypatch):
    for module in (hdf5, variables):
        monkeypatch.setattr(module, "MAP_ABOVE_BYTES", map_above)
    write("data/part.h5", {"group/y": VALUES, "group/back": h5py.ExternalLink("master.h5", "/")})
    links = {
        "y": h5py.ExternalLink("part.h5", "group/y"),
        "g": h5py.ExternalLink("part.h5", "group"),
    }
    write("data/master.h5", links | {"time": np.arange(4.0)})
    for name in ("y", "g/y"):
        np.testing.assert_array_equal(read_array(f"data/master.h5:{name}"), VALUES)
    assert "holds several arrays" in refusal("data/master.h5")


@pytest.mark.parametrize(
    "link", [h5py.ExternalLink("gone.h5", "/data"), h5py.SoftLink("/data"), h5py.SoftLink("/y")]
)
def test_a_broken_link_is_named_and_its_neighbour_does_not_stand_in(link):
    write("master.h5", {"y": link, "time": np.arange(4.0)})
    for spec in ("master.h5", "master.h5:y"):
        assert f"{link.path}, which is missing" in refusal(spec)
    assert read_array("master.h5:time").shape == (4,)


@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_virtual_dataset_is_read_only_if_all_its_sources_are_there(is_absolute):
    layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
    write("data/part.h5", {"frame": VALUES[1]})
    source = Path("data/part.h5").resolve() if is_absolute else "part.h5"
    layout[0] = h5py.VirtualSource(".", "own", VALUES.shape[1:])
    layout[1] = h5py.VirtualSource(source, "frame", VALUES.shape[1:])
    with h5py.File("data/all.h5", "w") as file:
        file["own"] = VALUES[0]
        file.create_virtual_dataset("frames", layout)
    np.testing.assert_array_equal(read_array("data/all.h5:frames"), VALUES)
    shutil.move("data", "moved")
    np.testing.assert_array_equal(read_array("moved/all.h5:frames"), VALUES)
    write("moved/part.h5", {"renamed": VALUES[1]})
    assert "part.h5:frame is missing" in refusal("moved/all.h5:frames")
    Path("moved/part.h5").unlink()
    assert "part.h5:frame is missing" in refusal("moved/all.h5:frames")


def test_a_type_that_numpy_lacks_does_not_hide_the_rest():
    with h5py.File("scan.h5", "w") as file:
        file["y"] = VALUES
        h5py.h5d.create(file.id, b"stamp", h5py.h5t.UNIX_D64LE, h5py.h5s.create_simple((1,)))
    np.testing.assert_array_equal(read_array("scan.h5"), VALUES)


def test_a_missing_filter_names_the_package():
    with h5py.File("scan.h5", "w") as file:
        options = {"chunks": (4,), "compression": 32999, "allow_unknown_filter": True}
        file.create_dataset("y", (4,), "f4", **options).id.write_direct_chunk((0,), b"packed")
    assert "pip install hdf5plugin" in refusal("scan.h5")


def test_raw_bytes_in_another_file_are_not_read():
    Path("notes").write_bytes(bytes(8))
    with h5py.File("scan.h5", "w") as file:
        file.create_dataset("y", (8,), "u1", external=[("notes", 0, 8)])
    assert "raw bytes in another file, notes" in refusal("scan.h5")


@pytest.mark.parametrize("others", [{}, {"dataset/csm": VALUES}])
def test_ismrmrd_raw_data_is_refused_by_name(others):
    samples = h5py.vlen_dtype(np.float32)
    readout = np.dtype([("head", [("version", "u2")]), ("traj", samples), ("data", samples)])
    with h5py.File("raw.mrd", "w") as file:
        file.create_dataset("dataset/data", (3,), readout)
        file.update(others | {"dataset/xml": "<ismrmrdHeader/>"})
    assert "ISMRMRD" in refusal("raw.mrd")


@pytest.mark.skipif(os.name == "nt", reason="it locks the file as POSIX does")
def test_a_file_that_another_program_is_writing_is_not_called_damaged():
    import fcntl

    write("scan.h5", {"y": VALUES})
    with Path("scan.h5").open("rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "lock" in refusal("scan.h5")


def test_a_datasets_name_keeps_its_slashes_and_colons(monkeypatch):
    class WindowsPath(PureWindowsPath):
        def is_file(self):
            return Path(self.as_posix()).is_file()

    write("data/scan.h5", {"10:30/exchange/data": VALUES})
    spec = "data/scan.h5:10:30/exchange/data"
    np.testing.assert_array_equal(read_array(spec), VALUES)
    monkeypatch.setattr(arrays, "Path", WindowsPath)
    for given in (spec, WindowsPath(spec)):
        assert arrays.split_spec(given) == (WindowsPath("data/scan.h5"), "10:30/exchange/data")
