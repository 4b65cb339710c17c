import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch

import unrolled_vamp as uvamp
from benchmarks.hard_problems import Problem, decibels, gaussian, nmse
from unrolled_vamp.cli.app import main
from unrolled_vamp.cli.commands import reconstruct
from unrolled_vamp.core import chunks
from unrolled_vamp.evaluation.out_of_distribution import measurement_statistics
from unrolled_vamp.io.arrays import read_array

A, X, Y = Problem(lambda rng: gaussian(rng, 120, 200)).draw(120)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("A.npy", A)
    np.save("y.npy", Y[:5])
    recipe = {"measurements": measurement_statistics(torch.tensor(Y))}
    uvamp.save(uvamp.VAMP(A, uvamp.BernoulliGaussian(0.1), 2e-5), "net.safetensors", recipe)

    def run(line, status=0):
        with pytest.raises(SystemExit) as stop:
            main(["reconstruct", *line.split()])
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed

    return run


@pytest.mark.parametrize("source", ["--matrix data.mat:A", "--model net.safetensors"])
@pytest.mark.parametrize("out", ["x.npy", "x.npz", "x.MAT", "x.csv"])
def test_from_a_matrix_or_a_model_to_any_format(run, source, out):
    scipy.io.savemat("data.mat", {"A": A, "y": Y[:5].T})
    assert "0 of 5 signals unreliable" in run(f"data.mat:y {source} --out {out}").out
    assert decibels(nmse(read_array(out), X[:5]).mean()) < -43


@pytest.mark.parametrize("source", ["--matrix A.npy", "--model net.safetensors"])
def test_unreliable_signals_are_counted_and_listed(run, source):
    y = np.stack([Y[0], np.nan * Y[1], A @ np.cos(np.arange(200) ** 2) / 2.3, 0 * Y[0]])
    np.save("y.npy", y)
    printed = run(f"y.npy {source} --out x.npy --details d.csv").out
    assert "2 of 4 signals unreliable" in printed and "(signal 2): y is all NaN" in printed
    rows = list(csv.DictReader(Path("d.csv").read_text().splitlines()))
    assert [row["reliable"] for row in rows] == ["True", "False", "False", "True"]


@pytest.mark.parametrize("source", ["--matrix A.npy", "--model net.safetensors"])
def test_weights_gaps_and_outliers_are_reported(run, source):
    y, weights = Y[:2].copy(), np.ones(120)
    y[0, 5], y[1, 9], y[:, 30], weights[30] = np.nan, 3.0, 50.0, 0
    Path("y.csv").write_text("\n".join(",".join(map(str, row)) for row in y).replace("nan", ""))
    np.save("w.npy", weights)
    printed = run(f"y.csv {source} --weights w.npy --out x.npy --details d.npz").out
    assert "Missing measurements: 3." in printed and "noisy: 1." in printed
    assert np.argwhere(np.load("d.npz")["weights"] == 0).tolist() == [
        [0, 5],
        [0, 30],
        [1, 9],
        [1, 30],
    ]
    assert decibels(nmse(read_array("x.npy"), X[:2]).mean()) < -40


def test_a_model_flags_other_units_and_offsets(run):
    np.save("y.npy", np.stack([Y[0], 1000 * Y[1], Y[2] / 1000, Y[3] + 0.5]))
    report = json.loads(run("y.npy --model net.safetensors --out x.npy --json").out)
    assert report["verdicts"] == ["reliable"] + ["unfamiliar"] * 3 and report["unreliable"] == 3


def test_a_model_without_a_matrix_takes_one(run):
    uvamp.save(uvamp.VAMP(None, uvamp.BernoulliGaussian(0.1)), "free.safetensors")
    line = "y.npy --model free.safetensors --out x.npy"
    assert "--matrix" in run(line, 1).err
    assert "--noise-variance" in run(f"{line} --matrix A.npy", 1).err
    run(f"{line} --matrix A.npy --noise-variance 2e-5")
    assert decibels(nmse(np.load("x.npy"), X[:5]).mean()) < -43


def test_chunks_show_progress_and_details_hold_everything(run, monkeypatch):
    monkeypatch.setattr(chunks, "chunk_size", lambda *_: 2)
    np.save("A.npy", np.column_stack([A, 0 * A[:, 0]]))
    printed = run("y.npy --matrix A.npy --out x.npy --details d.npz")
    assert "Reconstructing" in printed.err and "Columns 201 (counting from 1)" in printed.err
    with np.load("d.npz") as details:
        assert details["inclusion"].shape == (5, 201) and not details["reliable"].any()
        assert details["undetermined"].nonzero()[0].tolist() == [200]
    assert decibels(nmse(np.load("x.npy")[:, :200], X[:5]).mean()) < -43


def test_the_error_map_holds_the_variances(run):
    run("y.npy --matrix A.npy --out x.npy --error-map v.csv --details d.npz")
    np.testing.assert_allclose(
        np.loadtxt("v.csv", delimiter=","), np.load("d.npz")["variance"], 1e-6
    )
    assert "other than --out" in run("y.npy --matrix A.npy --out z.npy --error-map z.npy", 1).err


def test_decimal_commas_are_not_taken_for_two_signals(run, tmp_path):
    (tmp_path / "commas.csv").write_text("21,5\n22,25\n3,5\n")
    np.save("I.npy", np.eye(3))
    assert "decimal" in run("commas.csv --matrix I.npy --out x.npy", 1).err


def test_one_signal_and_a_square_file(run):
    np.save("one.npy", Y[0])
    run("one.npy --matrix A.npy --out one-x.npy")
    assert np.load("one-x.npy").shape == (200,)
    np.save("y.npy", Y.T)
    assert "--layout" in run("y.npy --matrix A.npy --out x.npy", 1).err
    run("y.npy --matrix A.npy --out x.npy --layout columns")
    assert decibels(nmse(np.load("x.npy"), X).mean()) < -43


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("y.npy --out x.npy", "Give --matrix"),
        ("y.npy --matrix A.npy --out y.npy", "already exists"),
        ("nope.npy --matrix A.npy --out y.npy/x.npy", "y.npy is not a folder"),
        ("nope.npy --matrix A.npy --out x.npy --details y.npy/d.csv", "y.npy is not a folder"),
        ("y.npy --matrix A.npy --out x.xlsx", "End its name in"),
        ("y.npy --matrix A.npy --out x.csv --details x.csv", "other than --out"),
        ("y.npy --matrix y.npy --out x.npy --basis nope", "not known"),
        ("y.npy --model net.safetensors --out x.npy --basis dct", "own prior"),
        ("A.npy --matrix y.npy --out x.npy", "120×200.*5 entries"),
        ("nope.npy --matrix A.npy --out x.npy", "does not exist"),
        ("y.npy --matrix y.npy --out x.npy --prior nope", "choices are"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(run, line, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    error = run(line, 1).err
    assert re.search(message, error) and error.count("\n") == 1
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_failed_write_leaves_nothing_that_blocks_the_next_try(run, monkeypatch):
    def fill_the_disk(*_):
        raise OSError("No space left on device")

    line = "y.npy --matrix A.npy --out x.npy --details d.csv"
    with monkeypatch.context() as patch:
        patch.setattr(reconstruct, "_write_details", fill_the_disk)
        assert "No space" in run(line, 1).err
    run(line)


def test_a_tilde_is_home_and_what_was_skipped_is_said(run, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    np.savetxt("y.csv", Y[0], header="volts", comments="")
    error = run("y.csv --matrix A.npy --out=~/x.npy --details=~/d.csv").err
    assert error == "Note: y.csv: skipped line 1 (above the numbers).\n"
    assert {path.name for path in (tmp_path / "home").iterdir()} == {"x.npy", "d.csv"}
    assert not Path("~").exists()
