"""``unrolled-vamp train``."""

import contextlib
import itertools
import math
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from unrolled_vamp.cli.console import print_table, warn
from unrolled_vamp.cli.options import DeviceOption, LayoutOption, usable_device
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.atomic import expand_home
from unrolled_vamp.io.shipped import shipped_folder

if TYPE_CHECKING:
    from unrolled_vamp.training import FitOptions, Run
    from unrolled_vamp.training.recipes.changes import Changes

DEFAULT_RECIPE = "lvamp"
# Shipped recipes that read runs/NAME, which train/prepare_NAME.py writes.
_PREPARED = {"ecg": "ecg", "image": "pictures"}
_CHECKED_BY = {"ImageNetwork": "picture PICTURE --model", "Detector": "error-rate --model"}


def train(
    recipe: Annotated[
        str | None,
        typer.Argument(
            help="A YAML file or a shipped name. By default lvamp, if no data is given."
        ),
    ] = None,
    matrix: Annotated[str | None, typer.Option(help="A file with the matrix A.")] = None,
    signals: Annotated[str | None, typer.Option(help="A file with example signals x.")] = None,
    noise_variance: Annotated[
        float | None, typer.Option(help="The variance of each measurement's noise; 0 for none.")
    ] = None,
    measurements: Annotated[
        str | None,
        typer.Option(help="A file with real measurements y: the signals' own, or alone."),
    ] = None,
    layout: LayoutOption = None,
    out: Annotated[
        Path | None, typer.Option(help="The run's folder. By default a new one under runs/.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the run that this command began in --out.")
    ] = False,
    depth: Annotated[int | None, typer.Option(min=1, help="The number of layers.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Optimizer steps in each stage.")] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, help="Seed of the data and the first weights.")
    ] = None,
    device: DeviceOption = "cpu",
    devices: Annotated[int, typer.Option(min=1, help="Processes on each machine.")] = 1,
    nodes: Annotated[int, typer.Option(min=1, help="The number of machines.")] = 1,
    activation_checkpointing: Annotated[
        bool, typer.Option("--activation-checkpointing", help="Trade time for memory.")
    ] = False,
    compile: Annotated[
        bool | None, typer.Option(help="Compile the layers. By default, if the run repays it.")
    ] = None,
    progress: Annotated[bool, typer.Option(help="Show the progress bar.")] = True,
) -> None:
    """Train a network or a prior, and write OUT/model.safetensors.

    With no arguments, this trains learned VAMP on the standard sparse problem. From --signals it
    learns a prior, which serves any matrix; with --matrix and --noise-variance too, a network.
    From --matrix and --measurements it learns a prior with no examples at all. Beside a recipe,
    those options replace the recipe's own.
    """
    automatic = recipe is None and bool(signals or measurements)
    if measurements and not signals and not automatic:
        raise InputError("Beside a recipe, --measurements needs --signals: the true x of each.")
    if resume and out is None:
        raise InputError("--resume needs --out: the folder of the run to continue.")
    if noise_variance is not None and not 0 <= noise_variance < math.inf:
        raise InputError(f"--noise-variance must be finite and at least 0, not {noise_variance}.")
    if automatic and not matrix and (measurements or noise_variance is not None):
        given = "--measurements" if measurements else "--noise-variance"
        raise InputError(f"{given} needs --matrix. For a prior, give --signals alone.")
    if automatic and depth and not (matrix and signals):
        raise InputError("--depth is for a network. These options learn a prior, which has none.")
    if automatic and matrix and noise_variance is None and not measurements:
        raise InputError("--signals needs --noise-variance (0 for no noise), or --measurements.")
    if recipe in _PREPARED and not signals and not Path("runs", _PREPARED[recipe]).is_dir():
        script = shipped_folder("train") / f"prepare_{_PREPARED[recipe]}.py"
        raise InputError(f"The recipe {recipe} has no data yet. First run: python {script}")

    from unrolled_vamp.training import FitOptions, read_recipe
    from unrolled_vamp.training.recipes.changes import Changes

    options = FitOptions(
        resume=resume,
        device=usable_device(device),
        devices=devices,
        nodes=nodes,
        activation_checkpointing=activation_checkpointing,
        compile=compile,
        progress=progress,
    )
    changes = Changes(
        matrix=matrix,
        signals=signals,
        measurements=measurements,
        layout=layout,
        noise_variance=noise_variance,
        depth=depth,
        steps=steps,
    )
    if automatic:
        name, start, own_seed = Path(signals or measurements or "").stem, _automatic(changes), 0
    else:
        plan = read_recipe(recipe or DEFAULT_RECIPE, changes)
        name, start, own_seed = Path(recipe or DEFAULT_RECIPE).stem, plan.train, plan.seed
    with run_folder(out, name) as folder:
        run = start(folder=folder, seed=own_seed if seed is None else seed, **options)
    if run.path is not None:  # Of several processes, only the one that wrote reports.
        report(run, run.path)


def _automatic(files: "Changes") -> Callable[..., "Run"]:
    from unrolled_vamp.core.checks import check_finite
    from unrolled_vamp.io.arrays import read_matrix, read_signals
    from unrolled_vamp.tasks.signals.training.learning import learning_run

    matrix = read_matrix(files.matrix) if files.matrix else None
    lengths = (None, None) if matrix is None else matrix.shape[::-1]
    x, y = (
        check_finite(file, read_signals(file, length, files.layout)).numpy() if file else None
        for file, length in zip((files.signals, files.measurements), lengths, strict=True)
    )
    if matrix is None and x is not None and files.layout is None:
        print(
            f"Note: read {len(x):,} signals of {x.shape[1]:,} entries, one in each row. If they "
            "are columns, give --layout columns.",
            file=sys.stderr,
        )
    noise, steps = files.noise_variance, files.steps
    return lambda **options: learning_run(
        x, y, matrix, noise, steps, True, cast("FitOptions", options), files.depth
    )


@contextlib.contextmanager
def run_folder(out: Path | None, name: str) -> Iterator[Path]:
    """The folder that was asked for, or a fresh one. A run that stops is told how to go on."""
    from unrolled_vamp.training.run.folder import holds_a_run

    folder = _fresh_folder(name) if out is None else expand_home(out)
    try:
        yield folder
    except (KeyboardInterrupt, SystemExit, OSError):
        if holds_a_run(folder):
            again = f"--out {shlex.quote(str(folder))} --resume" if out is None else "--resume"
            print(f"Stopped. To go on, run the same command with {again}", file=sys.stderr)
        raise
    finally:
        if out is None:
            with contextlib.suppress(OSError):  # Only empty folders go.
                folder.rmdir()
                folder.parent.rmdir()


def _fresh_folder(name: str) -> Path:
    """Make runs/NAME-1, or the next that is free. Making it reserves it against other runs."""
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (folder := Path("runs", f"{name}-{number}")).mkdir()
            break
    return folder


def report(run: "Run", path: Path) -> None:
    """Print what came of a run, and the command that checks it."""
    from unrolled_vamp.networks.base import Network

    recipe = run.network.recipe or {}
    error_name = recipe["result"]["error_name"]
    is_prior = not isinstance(run.network, Network)
    if is_prior:
        print(f"{recipe['choice']}: the {error_name} is {run.nmse_db[-1]:.1f} dB.")
    else:
        layers = range(1, run.network.depth + 1)[-len(run.nmse_db) :]
        columns = {"layer": layers, "untrained": run.untrained_nmse_db, "trained": run.nmse_db}
        print_table(columns, f"Validation {error_name} (dB)")
    if run.skipped:
        warn(
            f"{run.skipped} steps had no finite gradient and were skipped. Lower the learning rate."
        )
    if error_name == "NMSE" and not run.nmse_db[-1] < 0:
        warn("This model does no better than a guess of zero. Check the matrix, data and noise.")
    elif recipe["stages"] and run.nmse_db == run.untrained_nmse_db:
        print("No training step improved on the starting model, so that is the one saved.")
    print(f"Saved {path}")
    quoted = shlex.quote(str(path))
    if is_prior:
        print(f"Use it with: unrolled-vamp reconstruct Y --model {quoted} --matrix A --out X")
        return
    check = _CHECKED_BY.get(type(run.network).__name__, "evaluate")
    print(f"Check it with: unrolled-vamp {check} {quoted}")
