import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp
from unrolled_vamp.cli.app import main
from unrolled_vamp.tasks.signals.recordings import read_ecg

PREPARE = Path(__file__).parents[3] / "train" / "prepare_ecg.py"
RECORDING = np.random.default_rng(0).normal(size=1800).cumsum() / 30


def prepare(*arguments):
    with mock.patch.object(sys, "argv", [str(PREPARE), *arguments]):
        runpy.run_path(str(PREPARE), run_name="__main__")


def test_the_recipe_runs_on_what_scipy_serves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch("scipy.datasets.electrocardiogram", return_value=RECORDING):
        prepare()
    train, test = np.load("runs/ecg/train.npy"), np.load("runs/ecg/test.npy")
    np.testing.assert_allclose(test, [RECORDING[1440:1696]], rtol=1e-6)
    assert not np.isin(test, train).any()
    with pytest.raises(SystemExit, match="0"):
        main(["train", "ecg", "--steps", "1", "--depth", "2", "--out", "run", "--no-progress"])
    assert uvamp.load("run").depth == 2


def test_a_file_serves_instead_and_nothing_is_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savetxt("lead.csv", RECORDING, header="mV", comments="")
    prepare("lead.csv")
    np.testing.assert_allclose(np.load("runs/ecg/train.npy")[1], RECORDING[5:261], rtol=1e-6)
    with pytest.raises(SystemExit, match="exists"):
        prepare("lead.csv")
    np.save("leads.npy", np.ones((900, 2)))
    with pytest.raises(uvamp.InputError, match="one lead"):
        read_ecg("leads.npy")


@pytest.mark.parametrize("failure", [ImportError, ConnectionError])
def test_a_failed_download_points_to_a_file(failure):
    with (
        mock.patch("scipy.datasets.electrocardiogram", side_effect=failure),
        pytest.raises(uvamp.InputError, match="name a file"),
    ):
        read_ecg()


def test_the_shipped_model_on_the_unseen_minute(shared_data):
    x = torch.from_numpy(np.load(shared_data / "ecg" / "test-signals.npy"))
    result = uvamp.evaluate(uvamp.load("ecg"), x)
    assert result.nmse_db[-1] < -29
    np.testing.assert_allclose(result.nmse_db, result.predicted_nmse_db, atol=1)
