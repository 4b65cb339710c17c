import errno
import os
import tempfile

import numpy as np
import pytest
import torch

from unrolled_vamp import InputError
from unrolled_vamp.io.arrays import read_array, write_array
from unrolled_vamp.io.arrays.writing import WRITTEN_FORMATS
from unrolled_vamp.io.atomic import atomic_write, check_destination, check_unused
from unrolled_vamp.io.pictures import list_pictures, read_picture, write_picture


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    home = tmp_path / "home"
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    for name in ("~/x.npy", "~/new/x.mat", "~old.npy"):
        write_array(name, torch.eye(2, requires_grad=True))
        np.testing.assert_array_equal(read_array(name), np.eye(2))
    write_picture("~/x.png", np.eye(2))
    np.testing.assert_array_equal(read_picture("~/x.png"), np.eye(2))
    assert list_pictures("~") == [home / "x.png"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["home", "~old.npy"]
    with pytest.raises(InputError, match="already exists"):
        check_unused("~/x.npy")


def test_checking_a_place_leaves_nothing(tmp_path):
    (tmp_path / "file").write_text("mine")
    assert check_destination(tmp_path / "file") == tmp_path / "file"
    assert check_unused(tmp_path / "a/b/x.npy") == tmp_path / "a/b/x.npy"
    for name, cause in {
        "file/a/x": "not a folder",
        "a/" + "x" * 300: "long",
        "": "is a fol",
    }.items():
        with pytest.raises(InputError, match=cause):
            check_destination(tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_folder_without_permission_is_refused(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))

    monkeypatch.setattr(tempfile, "mkdtemp", refuse)
    with pytest.raises(InputError, match=r"x\.npy: Permission denied"):
        check_unused(tmp_path / "x.npy")


@pytest.mark.parametrize("suffix", WRITTEN_FORMATS)
def test_a_failed_write_names_the_file_and_leaves_nothing(tmp_path, suffix):
    resource = pytest.importorskip("resource")
    limits, path = resource.getrlimit(resource.RLIMIT_FSIZE), tmp_path / f"x{suffix}"
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError) as caught, atomic_write(path) as temporary:
            write_array(temporary, np.ones((600, 600)))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.filename == str(path) and "partial" not in str(caught.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", WRITTEN_FORMATS)
def test_masked_entries_are_refused_and_an_empty_batch_is_written(tmp_path, suffix):
    with pytest.raises(InputError, match="masked"):
        write_array(tmp_path / f"x{suffix}", np.ma.masked_equal(np.eye(2), 0))
    write_array(tmp_path / f"x{suffix}", np.zeros((0, 3)))
    with pytest.raises(InputError, match="empty"):
        read_array(tmp_path / f"x{suffix}")
