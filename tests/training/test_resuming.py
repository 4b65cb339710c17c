import errno
import itertools
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

import unrolled_vamp as uvamp
from tests.training.small import DATA, network, weights
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.training import Stage, fit
from unrolled_vamp.training.run import monitor
from unrolled_vamp.training.run.devices import Hardware

STAGES = [
    Stage(steps=4, batch_size=8, loss="denoising", validate_every=3),
    Stage(steps=3, batch_size=8, schedule="layerwise", validate_every=2),
]


@pytest.fixture(autouse=True)
def no_pictures_or_theory(monkeypatch):
    monkeypatch.setattr(monitor, "draw_shrinkers", lambda *_: None)
    monkeypatch.setattr(monitor, "predicted_nmse_db", lambda *_: None)


def train(folder, net=None, stages=STAGES, **options):
    return fit(net or network(depth=2), DATA, stages, folder=folder, progress=False, **options)


@pytest.fixture(scope="module")
def unbroken():
    run = train(None)
    assert run.network.recipe["result"]["best_step"] == 10
    return weights(run.network)


def assert_resumes(folder, unbroken):
    if (folder / "model.safetensors").exists():
        assert weights(uvamp.load(folder)).isfinite().all()
    assert torch.equal(weights(uvamp.load(train(folder, resume=True).path)), unbroken)
    assert not list(folder.glob(".partial-*"))


@pytest.mark.parametrize(
    ("number", "raised", "step"),
    [(signal.SIGINT, KeyboardInterrupt, 4), (signal.SIGTERM, SystemExit, 7)],
)
def test_a_signal_stops_a_run_that_then_resumes(number, raised, step, unbroken, tmp_path):
    net, steps = network(depth=2), itertools.count(1)
    net.layers[0].denoiser.odds.theta.register_hook(
        lambda _: signal.raise_signal(number) if next(steps) == step else None
    )
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(raised) as stop:
            train(tmp_path, net)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert getattr(stop.value, "code", 1)
    assert not uvamp.load(tmp_path).recipe["result"]["finished"]
    assert_resumes(tmp_path, unbroken)


def test_a_kill_in_the_middle_of_any_write_resumes(unbroken, tmp_path, monkeypatch):
    remains, write = [], Path.write_bytes

    def write_and_keep_what_a_kill_would_leave(path, data):
        write(path, bytes(data)[:100])
        remains.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(remains))))
        write(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_and_keep_what_a_kill_would_leave)
        train(tmp_path / "run")
    assert len(remains) > 12
    for folder in [*remains, tmp_path / "run"]:
        assert_resumes(folder, unbroken)


@pytest.mark.parametrize("room", [4, 5])
def test_a_full_disk_leaves_the_last_checkpoint(room, unbroken, tmp_path, monkeypatch):
    writes, write = itertools.count(), Path.write_bytes

    def write_until_full(path, data):
        if next(writes) >= room:
            write(path, bytes(data)[:100])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(path, data)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "write_bytes", write_until_full)
        train(tmp_path)
    assert weights(uvamp.load(tmp_path)).any()
    assert_resumes(tmp_path, unbroken)


def test_an_earlier_run_is_neither_overwritten_nor_continued_as_another(tmp_path):
    model = train(tmp_path).path
    before = model.read_bytes()
    for options, message in [
        ({}, "already holds a run"),
        ({"resume": True, "seed": 1}, r"other settings \(seed\)"),
        ({"resume": True, "stages": STAGES[:1]}, r"other settings \(stages\)"),
        ({"resume": True, "net": network(depth=2, seed=1)}, r"\(matrix or data\)"),
    ]:
        with pytest.raises(InputError, match=message):
            train(tmp_path, **options)
    assert model.read_bytes() == before


def test_a_folder_without_a_run_is_not_resumed(tmp_path):
    for folder in (tmp_path, tmp_path / "mistyped"):
        with pytest.raises(InputError, match="holds no run"):
            train(folder, resume=True)
    assert not list(tmp_path.iterdir())


def test_a_later_rank_that_cannot_see_the_run_does_not_start_afresh(tmp_path, monkeypatch):
    monkeypatch.setenv("NODE_RANK", "1")
    with pytest.raises(InputError, match="Every process must see"):
        train(tmp_path, resume=True, nodes=2)


@pytest.mark.parametrize("resume", [False, True])
def test_a_run_stopped_before_its_first_save_starts_again(resume, unbroken, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    net = network(depth=2)
    net.layers[0].register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, net)
    assert not (tmp_path / "training-state.pt").exists()
    assert torch.equal(weights(train(tmp_path, resume=resume).network), unbroken)
    assert not list(tmp_path.glob(".*"))


def test_resuming_never_replaces_a_model_that_the_run_did_not_write(unbroken, tmp_path):
    model = train(tmp_path).path
    newer = uvamp.load(model)  # with the run's own recipe
    next(newer.parameters()).data += 1
    uvamp.save(newer, model)
    with pytest.raises(InputError, match="not the model that this run saved"):
        train(tmp_path, resume=True)
    assert torch.equal(weights(uvamp.load(model)), weights(newer))
    model.unlink()
    assert_resumes(tmp_path, unbroken)


def test_lightning_ignores_the_checkpoint_of_a_requeued_job(unbroken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"NTASKS": 1, "JOB_ID": 7, "PROCID": 0, "NODEID": 0, "LOCALID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    Path("hpc_ckpt_1.ckpt").write_text("another job's")
    assert torch.equal(weights(train("run").network), unbroken)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["hpc_ckpt_1.ckpt", "run"]
    assert not Hardware(nodes=2).trainer().strategy.cluster_environment.auto_requeue


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_damaged_or_pickled_state_is_refused_and_never_run(tmp_path):
    train(tmp_path, stages=[])
    state = tmp_path / "training-state.pt"
    for spoil in (
        lambda: state.write_bytes(state.read_bytes()[:-50]),
        lambda: torch.save({"recipe": Payload(tmp_path / "ran")}, state),
    ):
        spoil()
        with pytest.raises(InputError, match="damaged"):
            train(tmp_path, stages=[], resume=True)
    assert not (tmp_path / "ran").exists()
