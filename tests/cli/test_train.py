import json
from pathlib import Path

import numpy as np
import pytest

import unrolled_vamp as uvamp
from unrolled_vamp.training.run import monitor


@pytest.fixture
def run(command_line, monkeypatch):
    monkeypatch.setattr(monitor, "draw_shrinkers", lambda *_: None)
    A = uvamp.IIDGaussian(8, 16).sample().numpy()
    x = uvamp.BernoulliGaussian(0.1).sample((200, 16), 1).numpy()
    np.savetxt("A.csv", A, delimiter=",")
    np.save("x.npy", x)
    np.save("y.npy", x @ A.T)
    np.save("gaps.npy", np.where(x > 1, np.nan, x))
    return command_line


def test_each_run_gets_a_fresh_folder_that_evaluate_understands(run):
    for number in (1, 2):
        code, out, _ = run("train --matrix A.csv --depth 2 --steps 3")
        assert code == 0 and str(Path(f"runs/lvamp-{number}/model.safetensors")) in out
    code, out, _ = run("evaluate runs/lvamp-2 --json")
    truth = uvamp.state_evolution(uvamp.load("runs/lvamp-2"), uvamp.BernoulliGaussian(0.1), 2e-5)
    assert json.loads(out)["predicted_nmse_db"] == pytest.approx(truth.nmse_db.tolist())


@pytest.mark.parametrize("rest", ["--noise-variance 1e-4", "--measurements y.npy"])
@pytest.mark.filterwarnings("ignore:.*diverged")  # A few of the short signals do.
def test_own_files_need_no_recipe(run, rest):
    code, _, err = run(
        f"train --matrix A.csv --signals x.npy {rest} --steps 2 --depth 2 --out mine"
    )
    assert code == 0, err
    assert uvamp.load("mine")(np.load("y.npy")).shape == (200, 16)


OWN_FILES = "train --matrix A.csv --signals x.npy --noise-variance 1e-4 --steps 2 --depth 1"


def test_no_progress_still_names_the_model_and_a_tilde_is_home(run, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    code, _, err = run(f"{OWN_FILES} --no-progress --out=~/x")
    assert code == 0 and "step " not in err and not Path("~").exists()
    assert f"Chosen: {uvamp.load(tmp_path / 'home' / 'x').recipe['choice']}" in err


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("--out A.csv/run", "cannot be written"),
        ("--out A.csv/run --devices 2", "cannot be written"),
        ("--out mistyped --resume", "holds no run"),
    ],
)
def test_a_useless_folder_is_refused_before_the_trials(run, rest, message):
    code, _, err = run(f"{OWN_FILES} {rest}")
    assert code == 1 and message in err and "Trying" not in err


def test_ctrl_c_says_how_to_go_on(run, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    command = "train --matrix A.csv --depth 2 --steps 3"
    with monkeypatch.context() as patch:
        patch.setattr(monitor.Monitor, "stepped", interrupt)
        code, _, err = run(command)
    assert code == 130 and f"--out {Path('runs/lvamp-1')} --resume" in err.replace("'", "")
    assert run(f"{command} --out runs/lvamp-1 --resume")[0] == 0
    assert uvamp.load("runs/lvamp-1").recipe["result"]["finished"]
    code, _, err = run(f"{command} --out runs/lvamp-1")
    assert code == 1 and "already holds a run" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nothing.yaml", "There is no recipe nothing.yaml. The shipped ones are"),
        ("--signals x.npy --noise-variance 0", "needs --matrix"),
        ("--signals x.npy --depth 3", "is for a network"),
        ("--matrix A.csv --signals x.npy", "needs --noise-variance"),
        ("--matrix A.csv --signals y.npy --noise-variance 0", "must have 16 entries"),
        ("--matrix A.csv --signals gaps.npy --noise-variance 0", "gaps.npy holds nan"),
        ("--matrix missing.csv", "missing.csv does not exist"),
        ("--noise-variance -1", "--noise-variance must be"),
        ("--resume", "needs --out"),
        ("--out A.csv", "is a file"),
        ("--device nowhere", "--device nowhere"),
        ("--depth 1000000000", "depth must be between"),
        ("x.npy", "x.npy: it is not YAML"),
    ],
)
def test_mistakes_get_one_line_and_leave_nothing(run, arguments, message):
    code, _, err = run(f"train {arguments}")
    assert code == 1 and message in err and err.count("\n") == 1
    assert not Path("runs").exists()


@pytest.mark.parametrize("recipe", ["ecg", "image", "image-from-nothing"])
def test_a_recipe_without_its_data_names_the_script_that_prepares_it(run, recipe):
    code, _, error = run(f"train {recipe}")
    assert code == 1 and Path(error.split("First run: python ")[1].strip()).is_file()
