"""Two ranks on gloo. They are started once, since each pays for importing torch."""

import functools
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import distributed

import unrolled_vamp as uvamp
from unrolled_vamp.cli import signals
from unrolled_vamp.cli.app import main
from unrolled_vamp.core import chunks
from unrolled_vamp.operators import streamed
from unrolled_vamp.tasks.sparse import cost

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")

RANDOM = np.random.default_rng(0)
A = RANDOM.choice(np.int8([-1, 1]), (90, 150))
X = RANDOM.standard_normal((3, 150)) * (RANDOM.random((3, 150)) < 0.08)
WEIGHTS = RANDOM.uniform(0.5, 2, 90)
Y = X @ A.T + 0.01 * RANDOM.standard_normal((3, 90)) / np.sqrt(WEIGHTS)
GAPPY = np.where(np.arange(90) == 70, np.nan, Y[0])  # Only the second rank has a gap.
PRIOR = uvamp.BernoulliGaussian(0.08)


@mock.patch.object(cost, "_SMALL_COST", 0)  # So that the matrix is not formed.
def calls(operator, rows):
    net = uvamp.VAMP(operator, PRIOR, 1e-4, depth=12)
    assessed = uvamp.assess(net, GAPPY[rows], weights=WEIGHTS[rows])
    return {
        "VAMP": net(Y[:, rows], weights=WEIGHTS[rows]).detach(),
        "assess": assessed.estimate,
        "reconstruct": uvamp.reconstruct(operator, GAPPY[rows], weights=WEIGHTS[rows]).estimate,
        "adjoint": operator.adjoint(operator(X)),
        "weights": assessed.weights,
    }


def error_of(call):
    with pytest.raises(uvamp.InputError) as caught:
        call()
    return str(caught.value)


def run_rank(rank):
    """What each process does: calls in Python, two commands, and a command in which rank 1 dies."""
    os.environ["RANK"] = str(rank)
    start = functools.partial(distributed.init_process_group, rank=rank, world_size=2)
    start("gloo", f"file://{Path.cwd()}/store")
    rows = slice(0, 31) if rank == 0 else slice(31, 90)
    own = np.full(A.shape, np.nan)  # The other rank's rows would be refused, if they were read.
    own[rows] = A[rows]
    operator = uvamp.Sharded(own, rows)
    seen = calls(operator, rows)
    seen["errors"] = [
        error_of(lambda: uvamp.Sharded(own[:31])),
        error_of(lambda: uvamp.Sharded(A[rows, rank:])),
        error_of(lambda: uvamp.assess(uvamp.VAMP(operator, PRIOR, 1e-4), Y[0, :31])),
        error_of(lambda: uvamp.VAMP(operator, PRIOR, 100.0**-rank)(Y[0, rows])),
    ]
    torch.save(seen, f"rank-{rank}.pt")
    distributed.destroy_process_group()

    def command(out):
        distributed.init_process_group = lambda name: start(
            name, f"file://{Path.cwd()}/{out}-store"
        )
        main(["reconstruct", "y.npy", "--matrix", "A.npy", "--out", f"{out}.npy"])

    for out, loaded, chunk in (("rows", 0, 2**19), ("signals", 2**22, 300)):
        streamed.LARGEST_TO_LOAD, chunks.CPU_ENTRIES = loaded, chunk
        with pytest.raises(SystemExit, match=r"^0$"):
            command(out)
    if rank == 1:
        signals.as_tensor = lambda _: os._exit(9)
    command("never")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """The folder in which two ranks have run, and each one's exit code, output and errors."""
    folder = tmp_path_factory.mktemp("ranks")
    np.save(folder / "A.npy", A)
    np.save(folder / "y.npy", Y)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment |= {"PYTHONPATH": str(Path(__file__).parents[2]), "WORLD_SIZE": "2"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen([sys.executable, __file__, rank], cwd=folder, env=environment, **pipes)
        for rank in "01"
    ]
    try:
        printed = [process.communicate(timeout=600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [1, 9], printed
    return folder, printed


def is_within_60_db(found, expected):
    return np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)


def test_two_ranks_give_the_result_of_one(ranks):
    first, second = (torch.load(ranks[0] / f"rank-{rank}.pt") for rank in (0, 1))
    alone = calls(streamed.Streamed(A), slice(None))
    assert torch.equal(torch.cat([first["weights"], second["weights"]]), alone.pop("weights"))
    for name, expected in alone.items():
        assert torch.equal(first[name], second[name])
        assert is_within_60_db(first[name], expected), name
    assert np.allclose(first["adjoint"], X @ A.T @ A)
    assert np.allclose(first["reconstruct"], X[0], atol=0.01)


def test_one_ranks_mistake_raises_on_both(ranks):
    first, second = (torch.load(ranks[0] / f"rank-{rank}.pt")["errors"] for rank in (0, 1))
    assert first == second
    causes = "rank 1: The matrix A holds nan", "one length", "rank 1: y has 31", "out of step"
    assert all(cause in error for cause, error in zip(causes, first, strict=True)), first


def test_the_command_splits_rows_or_signals_and_one_rank_prints(ranks):
    folder, (first, second) = ranks
    for out, operator in (("rows", streamed.Streamed(A)), ("signals", A)):
        expected = uvamp.reconstruct(operator, Y).estimate.numpy()
        assert is_within_60_db(np.load(folder / f"{out}.npy"), expected)
    assert first[0].count("Wrote") == 2
    assert second == ("", "")


def test_a_rank_that_dies_ends_the_job_and_leaves_only_whole_pieces(ranks):
    folder, (first, _) = ranks
    assert "Error: another rank has stopped" in first[1]
    assert not (folder / "never.npy").exists()
    assert [path.name for path in folder.glob("*.pieces/*")] == ["0.pt"]


def test_a_process_group_is_needed():
    assert "init_process_group" in error_of(lambda: uvamp.Sharded(A))


if __name__ == "__main__":
    run_rank(int(sys.argv[1]))
