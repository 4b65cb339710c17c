"""A job that was stopped goes on with --resume."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp
from unrolled_vamp.cli import job
from unrolled_vamp.core import chunks
from unrolled_vamp.operators import streamed
from unrolled_vamp.tasks.imaging.scans import pieces
from unrolled_vamp.tasks.sparse.reconstruction import Reconstructor

SIGNALS = "reconstruct y.npy --matrix A.npy --out"


class Killed(BaseException):
    pass


@pytest.fixture
def count_calls(monkeypatch):
    """Counts a function's calls in a list, and kills the job at call number ``fatal``."""

    def watch(owner, name, fatal):
        calls, original = [], getattr(owner, name)

        def counted(*arguments, **options):
            calls.append(None)
            if len(calls) == fatal:
                raise Killed
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)
        return calls

    return watch


@pytest.fixture
def run(command_line):
    random = np.random.default_rng(0)
    A = random.choice(np.int8([-1, 1]), (60, 100))
    x = random.standard_normal((6, 100)) * (random.random((6, 100)) < 0.08)
    np.save("A.npy", A)
    np.save("y.npy", x @ A.T + 0.01 * random.standard_normal((6, 60)))
    return command_line


def kill(run, command):
    with pytest.raises(Killed):
        run(command)
    assert not Path("x.npy").exists()


def check_resumed(run, command):
    assert run(f"{command} x.npy --resume")[0] == 0
    assert np.array_equal(np.load("x.npy"), np.load("whole.npy"))
    assert not list(Path().glob("*.pieces"))


def test_signals_resume_only_with_the_same_inputs(run, count_calls, monkeypatch):
    monkeypatch.setattr(chunks, "CPU_ENTRIES", 200)
    run(f"{SIGNALS} whole.npy")
    calls = count_calls(Reconstructor, "__call__", fatal=3)
    kill(run, f"{SIGNALS} x.npy")
    y = np.load("y.npy")
    np.save("y.npy", -y)
    assert "other inputs" in run(f"{SIGNALS} x.npy --resume")[2]
    np.save("y.npy", y)
    assert "other inputs" in run(f"{SIGNALS} x.npy --resume --noise-variance 1")[2]
    check_resumed(run, SIGNALS)
    assert len(calls) == 3 + 1


def test_one_signal_under_a_huge_matrix_resumes_from_its_products(run, count_calls, monkeypatch):
    monkeypatch.setattr(streamed, "LARGEST_TO_LOAD", 0)
    monkeypatch.setattr(job, "MAX_MATRIX_ENTRIES", 0)
    monkeypatch.setattr("os.fsync", lambda _: None)
    with h5py.File("A.h5", "w") as file:
        file.create_dataset("group/A", data=np.load("A.npy"), compression="gzip")
    np.save("y.npy", np.load("y.npy")[0])
    uvamp.save(uvamp.VAMP(None, uvamp.BernoulliGaussian(0.08), 1e-4, depth=2), "net.safetensors")
    command = "reconstruct y.npy --matrix A.h5:group/A --model net.safetensors --out"
    whole = count_calls(streamed.Streamed, "multiply", fatal=None)
    run(f"{command} whole.npy")
    passes = len(whole)
    calls = count_calls(streamed.Streamed, "multiply", fatal=passes // 2)
    kill(run, f"{command} x.npy")
    check_resumed(run, command)
    assert len(calls) <= passes + 1


def test_slices_resume(run, count_calls):
    np.save("noisy.npy", torch.rand(5, 16, 16, generator=torch.Generator().manual_seed(0)))
    command = "reconstruct noisy.npy --operator noise --axes slice,y,x --out"
    run(f"{command} whole.npy")
    calls = count_calls(pieces, "_assess_piece", fatal=5)
    kill(run, f"{command} x.npy")
    check_resumed(run, command)
    assert len(calls) == 5 + 1


def test_a_damaged_piece_is_named(run, count_calls, monkeypatch):
    monkeypatch.setattr(chunks, "CPU_ENTRIES", 300)
    count_calls(Reconstructor, "__call__", fatal=2)
    kill(run, f"{SIGNALS} x.npy")
    (piece,) = Path().glob("x.npy.*.pieces/*")
    piece.write_bytes(b"?")
    assert f"{piece} cannot be read" in run(f"{SIGNALS} x.npy --resume")[2]
