"""Two real processes on the gloo back end. Run as a script, this file is each of them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.training.small import PRIOR, network, weights
from unrolled_vamp.training import PriorData, Stage, fit

STAGES = [
    Stage(steps=20, batch_size=256, learning_rate=0.2, schedule="layerwise"),
    Stage(steps=60, batch_size=256, learning_rate=0.2),
]
DRAWN = []


class RecordedData(PriorData):
    def draw(self, network, count, generator):
        DRAWN.append(super().draw(network, count, generator))
        return DRAWN[-1]


def train(**options):
    data = RecordedData(prior=PRIOR, noise_variance=1e-3)
    # The last layer's damping has no effect on the loss, which DDP must put up with.
    return fit(
        network(depth=2, learn=["denoiser", "noise", "damping"]),
        data,
        STAGES,
        progress=False,
        **options,
    )


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_ranks_agree_with_each_other_and_with_one(tmp_path):
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    command = [sys.executable, __file__]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()
    first, second = (torch.load(tmp_path / f"rank-{rank}.pt") for rank in (0, 1))
    assert torch.equal(first["weights"], second["weights"])
    assert len(first["x"]) == len(second["x"]) == 128 and not torch.equal(first["x"], second["x"])
    assert first["wrote"] and not second["wrote"]
    assert len(list((tmp_path / "run" / "logs" / "measured").iterdir())) == 1
    assert first["nmse_db"] == pytest.approx(train().nmse_db[-1], abs=0.1)


if __name__ == "__main__":
    run = train(folder="run", devices=2, activation_checkpointing=True)
    seen = {"weights": weights(run.network), "x": DRAWN[-1].x, "nmse_db": run.nmse_db[-1]}
    torch.save(seen | {"wrote": run.path is not None}, f"rank-{torch.distributed.get_rank()}.pt")
    torch.distributed.barrier()
