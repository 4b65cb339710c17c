"""BART's pairs of files and HDF5 datasets, against bytes laid out by hand, h5py and BART."""

import os
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest

from unrolled_vamp import InputError
from unrolled_vamp.io.arrays import find_array, hdf5, read_array, variables, write_array

ARRAY = (np.arange(24).reshape(2, 1, 3, 4) * (1 - 2j)).astype(np.complex64)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["k.cfl", "k.hdr", "k"])
@pytest.mark.parametrize("is_large", [False, True])
def test_a_pair_is_in_column_order_under_any_of_its_names(name, is_large, tmp_path, monkeypatch):
    monkeypatch.setattr(variables, "MAP_ABOVE_BYTES", 0 if is_large else 2**20)
    (tmp_path / "k.hdr").write_bytes(b"# Dimensions\r\n2 1 3 4 1 1 \r\n# Command\r\nones 4\r\n")
    (tmp_path / "k.cfl").write_bytes(ARRAY.tobytes("F"))
    np.testing.assert_array_equal(read_array(name), ARRAY, strict=True)


@pytest.mark.parametrize("files", [("K[1].CFL", "K[1].HDR"), ("K[1].Cfl", "K[1].hdr")])
def test_a_pair_may_have_any_letter_case(files, tmp_path):
    (tmp_path / files[0]).write_bytes(ARRAY.tobytes("F"))
    (tmp_path / files[1]).write_text("# Dimensions\n2 1 3 4\n")
    for name in (*files, "K[1]"):
        np.testing.assert_array_equal(read_array(name), ARRAY)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs files with holes")
@pytest.mark.parametrize("name", ["k.cfl", "k.npy", "k.h5"])
def test_a_file_may_be_larger_than_the_memory(name, tmp_path):
    shape = (os.sysconf("SC_PAGE_SIZE"), os.sysconf("SC_PHYS_PAGES"))  # of 8 bytes each
    if name == "k.h5":
        with h5py.File(name, "w") as file:
            file.create_dataset("k", shape, "c8")[0, 0] = 2j
    elif name == "k.npy":
        np.lib.format.open_memmap(name, "w+", "c8", shape)[0, 0] = 2j
    else:
        (tmp_path / "k.hdr").write_text(f"# Dimensions\n{shape[0]} {shape[1]}\n")
        np.memmap(name, "c8", "w+", shape=shape)[0, 0] = 2j
    array = read_array(name)
    assert array.shape == shape and (array[0, 0], array[-1, -1]) == (2j, 0)
    (tmp_path / name).unlink()


@pytest.mark.skipif(not shutil.which("bart"), reason="BART is not installed")
def test_bart_reads_what_is_written_and_the_reverse():
    write_array("a.cfl", ARRAY)
    subprocess.run(["bart", "slice", "2", "1", "a", "b"], check=True)
    np.testing.assert_array_equal(read_array("b.cfl"), ARRAY[:, :, 1:2])


@pytest.mark.parametrize(
    ("header", "cause"),
    [(None, "needs k.hdr"), ("2 1 3 4", "no line of sizes"), ("# Dimensions\n2 13\n", "192 bytes")],
)
def test_a_broken_pair_is_named(header, cause, tmp_path):
    (tmp_path / "k.cfl").write_bytes(ARRAY.tobytes("F"))
    if header:
        (tmp_path / "k.hdr").write_text(header)
    with pytest.raises(InputError, match=cause):
        read_array("k.cfl")


def test_a_header_is_not_overwritten(tmp_path):
    (tmp_path / "k.hdr").write_text("mine")
    with pytest.raises(InputError, match=r"k\.hdr already exists"):
        write_array("k.cfl", ARRAY)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_datasets_are_found_by_path_and_by_their_usual_names():
    write_array("other.h5", ARRAY)
    with h5py.File("scan.h5", "w") as file:
        file["title"], file["link"] = "text", h5py.ExternalLink("other.h5", "x")
        file.create_dataset("one/KSpace", data=ARRAY, compression="gzip")
        file["two/pairs"] = ARRAY.view([("real", "f4"), ("imag", "f4")])
        file["one/theta"], file["two/theta"] = [1, 2], [3, 4]
    for spec in ("other.h5", "scan.h5:/two/pairs", "scan.h5:one/KSpace", "scan.h5"):
        np.testing.assert_array_equal(read_array(spec, ["kspace"]), ARRAY, strict=True)
    assert find_array("scan.h5:/two/pairs", ["angles", "theta"]) == "scan.h5:two/theta"
    assert find_array("scan.h5", ["theta"]) is None
    with pytest.raises(InputError, match=r"no array 'title'. It holds .*one/KSpace \(2×1×3×4\)"):
        read_array("scan.h5:title")


def test_a_plain_dataset_may_be_larger_than_the_limit(monkeypatch):
    for module in (hdf5, variables):
        monkeypatch.setattr(module, "MAP_ABOVE_BYTES", 0)
    monkeypatch.setattr(variables, "MAX_ENTRIES", 10)
    with h5py.File("scan.h5", "w", userblock_size=512) as file:
        file["plain"] = ARRAY
        file.create_dataset("packed", data=ARRAY, compression="gzip")
    np.testing.assert_array_equal(read_array("scan.h5:plain"), ARRAY)
    with pytest.raises(InputError, match="declares an array"):
        read_array("scan.h5:packed")
