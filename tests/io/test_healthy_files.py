"""Healthy files of unusual kinds are read, or refused for their true cause."""

import json
import os
import shutil
import struct
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from unrolled_vamp import InputError
from unrolled_vamp.io.arrays import read_array

VALUES = np.array([1.0, 2.0, 4.0])
TABLE = np.zeros(2, [(f"column{n}", "f8") for n in range(900)])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def refusal(spec):
    with pytest.raises(InputError) as caught:
        read_array(spec)
    assert "damaged" not in str(caught.value)
    return str(caught.value)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.qint8, torch.complex32, torch.float8_e4m3fn])
def test_tensors_of_types_that_numpy_lacks(dtype):
    x = torch.tensor(VALUES).float()
    quantized = torch.quantize_per_tensor(x, 0.5, 3, torch.qint8)
    torch.save(quantized if dtype == torch.qint8 else x.to(dtype), "x.pt")
    np.testing.assert_array_equal(read_array("x.pt"), VALUES)


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_program():
    torch.jit.script(torch.nn.Linear(2, 2)).save("x.pt")
    assert "other than tensors" in refusal("x.pt")


def test_an_archive_with_a_wide_table_and_the_finders_metadata():
    np.savez("x.npz", table=TABLE, x=VALUES)
    with zipfile.ZipFile("x.npz", "a") as archive:
        archive.writestr("__MACOSX/._x.npy", b"\0\5\26\7")
    np.testing.assert_array_equal(read_array("x.npz"), VALUES)
    np.save("table.npy", TABLE)
    assert "one array of numbers" in refusal("table.npy")


def test_what_matlab_saves_as_text():
    np.savetxt("x.mat", np.eye(3), "%16.7e")
    assert "save -v7" in refusal("x.mat")


def test_hdf5_names_that_are_not_utf_8():
    with h5py.File("x.h5", "w") as file:
        file.create_group(b"caf\xe9")[b"\xb5V"] = VALUES
    np.testing.assert_array_equal(read_array("x.h5"), VALUES)


@pytest.mark.skipif(os.name == "nt", reason="it copies a file that is open")
def test_hdf5_that_is_marked_as_being_written():
    with h5py.File("x.h5", "w", libver="latest") as file:
        file["x"] = VALUES
        file.flush()
        shutil.copy("x.h5", "copy.h5")
    assert "h5clear" in refusal("copy.h5")


@pytest.mark.skipif(sys.platform != "linux", reason="it needs files with holes")
def test_safetensors_larger_than_the_memory():
    count = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    header = json.dumps({"A": {"dtype": "F32", "shape": [count], "data_offsets": [0, 4 * count]}})
    with Path("x.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header.encode())
        file.truncate(file.tell() + 4 * count)
    assert ".npy" in refusal("x.safetensors")
    Path("x.safetensors").unlink()


@pytest.mark.parametrize("fields", [[("Re", "f4"), ("Im", "f4")], [("r", "i2"), ("i", "i2")]])
def test_complex_hdf5_as_other_programs_write_it(fields):
    with h5py.File("x.h5", "w") as file:
        file["x"] = np.array([(1, 2), (3, -4)], fields)
    np.testing.assert_array_equal(read_array("x.h5"), [1 + 2j, 3 - 4j])
