import io
import json
import pickle
import struct
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors.torch
import scipy.io
import scipy.sparse
import torch

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.arrays import read_array, read_matrix, read_signals, variables, write_array

MATRIX = np.random.default_rng(0).standard_normal((3, 5)) * (np.arange(15).reshape(3, 5) % 4 > 0)
COMPLEX = MATRIX[:2] + 1j * MATRIX[1:]
MATLAB_FILES = Path(scipy.io.matlab.__file__).parent / "tests" / "data"
HUGE = (10**6, 10**6)


def save_hdf5_mat(path, **variables):
    """Lay variables out as MATLAB's version 7.3 does."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            if scipy.sparse.issparse(value):
                node, value = file.create_group(name), value.tocsc()
                node.update(data=value.data, ir=value.indices, jc=value.indptr)
                node.attrs["MATLAB_sparse"] = np.uint64(value.shape[0])
            elif np.iscomplexobj(value):
                pairs = np.rec.fromarrays([value.real.T, value.imag.T], names="real,imag")
                node = file.create_dataset(name, data=pairs)
            else:
                node = file.create_dataset(name, data=value.T)
            node.attrs["MATLAB_class"] = np.bytes_("double")
    with path.open("r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


SAVERS = {
    "a.npy": np.save,
    "big-endian.npy": lambda path, a: np.save(path, a.astype(a.dtype.newbyteorder(">"))),
    "fortran.npy": lambda path, a: np.save(path, np.asfortranarray(a)),
    "a.npz": np.savez_compressed,
    "csr.npz": lambda path, a: scipy.sparse.save_npz(path, scipy.sparse.csr_array(a)),
    "coo.npz": lambda path, a: scipy.sparse.save_npz(path, scipy.sparse.coo_matrix(a)),
    "v4.mat": lambda path, a: scipy.io.savemat(path, {"A": a}, format="4"),
    "v5.mat": lambda path, a: scipy.io.savemat(path, {"A": a, "note": "text"}),
    "sparse.mat": lambda path, a: scipy.io.savemat(path, {"A": scipy.sparse.csc_array(a)}),
    "v73.mat": lambda path, a: save_hdf5_mat(path, A=a),
    "a.pt": lambda path, a: torch.save(torch.tensor(a).conj().resolve_conj().conj(), path),
    "dict.pt": lambda path, a: torch.save({"A": torch.tensor(a).to_sparse(), "step": 3}, path),
    "a.csv": lambda path, a: np.savetxt(path, a, delimiter=","),
    "a.tsv": lambda path, a: np.savetxt(path, a, delimiter="\t"),
    "a.txt": lambda path, a: np.savetxt(path, a, header="made by savetxt"),
}
REAL_SAVERS = {
    "a.safetensors": lambda path, a: safetensors.torch.save_file({"A": torch.tensor(a)}, path),
    "sparse73.mat": lambda path, a: save_hdf5_mat(path, A=scipy.sparse.csc_array(a)),
}
CASES = [(name, MATRIX) for name in SAVERS | REAL_SAVERS] + [(name, COMPLEX) for name in SAVERS]


@pytest.mark.parametrize(("name", "array"), CASES)
def test_every_format_gives_the_same_array_in_any_letter_case(tmp_path, name, array):
    (SAVERS | REAL_SAVERS)[name](tmp_path / name, array)
    read = read_array((tmp_path / name).rename(tmp_path / name.upper()))
    np.testing.assert_array_equal(read, array, strict=True)
    assert torch.from_numpy(read).is_contiguous()


@pytest.mark.parametrize("name", [n for n in SAVERS | REAL_SAVERS if n[-3:] not in "csv tsv txt"])
def test_a_truncated_file_is_named(tmp_path, name):
    path = tmp_path / name
    (SAVERS | REAL_SAVERS)[name](path, np.tile(MATRIX, (20, 20)))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match=rf"{name} is (truncated|damaged)"):
        read_array(path)


def test_version_73_is_not_transposed_and_logicals_become_numbers(tmp_path):
    square = MATRIX[:, :3]
    save_hdf5_mat(tmp_path / "a.mat", A=square)
    scipy.io.savemat(tmp_path / "b.mat", {"B": square > 0})
    np.testing.assert_array_equal(read_array(tmp_path / "a.mat"), square)
    np.testing.assert_array_equal(read_array(tmp_path / "b.mat"), 1.0 * (square > 0), strict=True)


@pytest.mark.skipif(not MATLAB_FILES.exists(), reason="this SciPy ships no test data")
def test_files_that_matlab_wrote():
    theta = np.arange(9)[None] * np.pi / 4
    table = np.array([[1.0, 2, 3, 4, 5], [2, 0, 0, 0, 0], [3, 0, 0, 0, 0]])
    for name, expected in {
        "testhdf5_7.4_GLNX86": theta,
        "testcomplex_6.1_SOL2": np.exp(1j * theta),
        "testmatrix_4.2c_SOL2": table,
        "testsparse_7.4_GLNX86": table,
        "testbool_8_WIN64": np.array([[1.0], [0.0]]),
    }.items():
        np.testing.assert_allclose(read_array(MATLAB_FILES / f"{name}.mat"), expected, atol=1e-15)
    assert read_array(MATLAB_FILES / "logical_sparse.mat").sum() == 5
    with pytest.raises(InputError, match="no array of numbers"):
        read_array(MATLAB_FILES / "teststruct_7.4_GLNX86.mat")


@pytest.mark.parametrize("name", ["both.mat", "both.npz", "both73.mat"])
def test_a_name_picks_one_of_several_variables(tmp_path, name):
    path, arrays = tmp_path / name, {"A": MATRIX, "y": COMPLEX}
    if name == "both.mat":
        scipy.io.savemat(path, arrays)
    else:
        (np.savez if name == "both.npz" else save_hdf5_mat)(path, **arrays)
    np.testing.assert_array_equal(read_array(f"{path}:y"), COMPLEX)
    for spec in (path, f"{path}:typo"):
        with pytest.raises(InputError, match=r"A \(3×5\), y \(2×5\)"):
            read_array(spec)


def test_signals_are_found_in_rows_or_columns(tmp_path):
    def read(array, length, layout=None):
        np.save(tmp_path / "y.npy", array)
        return read_signals(tmp_path / "y.npy", length, layout)

    for stored in (MATRIX, MATRIX.T):
        np.testing.assert_array_equal(read(stored, 5), MATRIX)
    for stored in (MATRIX[0], MATRIX[:1], MATRIX[:1].T):
        np.testing.assert_array_equal(read(stored, 5), MATRIX[:1])
    square = MATRIX[:, :3]
    np.testing.assert_array_equal(read(square, 3, "rows"), square)
    np.testing.assert_array_equal(read(square, 3, "columns"), square.T)
    with pytest.raises(InputError, match="--layout"):
        read(square, 3)
    with pytest.raises(InputError, match=r"3×5.*4 entries"):
        read(MATRIX, 4)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.pt", "plain.pt", "plain.npy"])
def test_pickled_objects_are_never_run(tmp_path, name, recwarn):
    path, payload = tmp_path / name, Touch(tmp_path / "ran")
    if name.startswith("plain"):
        path.write_bytes(pickle.dumps(payload))
    elif name == "a.pt":
        torch.save(payload, path)
    else:
        (np.save if name == "a.npy" else np.savez)(path, np.array([payload], dtype=object))
    with pytest.raises(InputError, match=name):
        read_array(path)
    assert not (tmp_path / "ran").exists()


def test_small_files_that_declare_huge_arrays_are_refused_with_the_limit(tmp_path):
    header = io.BytesIO()
    declaration = {"descr": "<f8", "fortran_order": False, "shape": HUGE}
    np.lib.format.write_array_header_1_0(header, declaration)
    (tmp_path / "a.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("A.npy", header.getvalue())
    sparse = scipy.sparse.coo_array(([1.0], ([0], [0])), shape=HUGE)
    scipy.sparse.save_npz(tmp_path / "sparse.npz", sparse)
    scipy.io.savemat(tmp_path / "sparse.mat", {"A": sparse}, do_compression=True)
    with h5py.File(tmp_path / "v73.mat", "w", userblock_size=512) as file:
        file.create_dataset("A", shape=HUGE, dtype="f8", chunks=(8, 8))
    torch.save(torch.zeros(1).expand(HUGE), tmp_path / "a.pt")
    text = json.dumps({"A": {"dtype": "F32", "shape": HUGE, "data_offsets": [0, 4 * 10**12]}})
    (tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", len(text)) + text.encode())
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="the limit is 268,435,456 entries"):
            read_array(path)


def test_a_large_npy_is_mapped_and_never_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(variables, "MAP_ABOVE_BYTES", 8)
    np.save(tmp_path / "a.npy", MATRIX)
    read = read_array(tmp_path / "a.npy")
    assert isinstance(read.base, np.memmap)
    read[:] = 0
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), MATRIX)


def test_messages_for_wrong_paths_and_matrices(tmp_path):
    np.save(tmp_path / "a.npy", np.where(MATRIX[1, 2] == MATRIX, np.nan, MATRIX))
    (tmp_path / "a.xlsx").write_text("1")
    (tmp_path / "empty.csv").touch()
    (tmp_path / "octave.mat").write_text(
        "# Created by Octave 9.2.0\n# name: A\n# type: scalar\n1\n"
    )
    for name, message in {
        "a.npy": "nan in row 2, column 3",
        "a.npy:A": "one unnamed array",
        "b.mat:A": "b.mat does not exist",
        "a.xlsx": "Save it as one of .npy",
        "empty.csv": "is empty",
        "octave.mat": "save -v7",
        "": "is a folder",
    }.items():
        with pytest.raises(InputError, match=message):
            read_matrix(tmp_path / name)


@pytest.mark.parametrize("suffix", [".npy", ".NPZ", ".mat", ".csv", ".tsv", ".txt"])
@pytest.mark.parametrize("array", [MATRIX, COMPLEX, np.float32(MATRIX), np.eye(3) + np.arange(3)])
def test_written_arrays_read_back_exactly_and_are_not_overwritten(tmp_path, suffix, array):
    path = tmp_path / f"x{suffix}"
    write_array(path, array)
    with pytest.raises(InputError, match="already exists"):
        write_array(path, 0 * array)
    np.testing.assert_array_equal(read_array(path).astype(array.dtype), array)
    assert list(tmp_path.iterdir()) == [path]
