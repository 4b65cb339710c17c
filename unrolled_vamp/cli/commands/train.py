"""``unrolled-vamp train`` and ``unrolled-vamp train-pictures``."""

import contextlib
import enum
import functools
import itertools
import math
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from unrolled_vamp.cli import options
from unrolled_vamp.cli.console import print_table, warn
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.atomic import expand_home
from unrolled_vamp.io.shipped import shipped_folder

# The shipped recipes that read their data from runs/NAME, which train/prepare_NAME.py writes.
_PREPARED = {"ecg": "ecg", "image": "pictures", "image-from-nothing": "pictures"}
# The command that checks a trained network of each class, where it is not `evaluate`.
_CHECKED_BY = {"ImageNetwork": "picture PICTURE --model", "Detector": "error-rate --model"}

Family = enum.StrEnum("Family", "scrambled blocks fourier blur pixels mri ct")
Out = Annotated[
    Path | None, typer.Option(help="The run's folder. By default a new one under runs/.")
]
Resume = Annotated[
    bool, typer.Option("--resume", help="Continue the run that this command began in --out.")
]


def train(
    recipe: Annotated[
        str | None,
        typer.Argument(
            help="A YAML file or a shipped name. By default lvamp, if no data is given."
        ),
    ] = None,
    matrix: Annotated[str | None, typer.Option(help="A file with the matrix A.")] = None,
    signals: Annotated[str | None, typer.Option(help="A file with example signals x.")] = None,
    channels: Annotated[
        bool, typer.Option("--channels", help="The first axis of each example holds channels.")
    ] = False,
    window: Annotated[
        int | None,
        typer.Option(min=2, help="--signals is one recording: cut it into windows of this length."),
    ] = None,
    noise_variance: Annotated[
        float | None, options.noise_option("The variance of each measurement's noise; 0 for none.")
    ] = None,
    measurements: Annotated[
        str | None,
        typer.Option(help="A file with real measurements y: the signals' own, or alone."),
    ] = None,
    layout: options.SignalLayout = None,
    out: Out = None,
    resume: Resume = False,
    depth: Annotated[int | None, typer.Option(min=1, help="The number of layers.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Optimizer steps in each stage.")] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, help="Seed of the data and the first weights.")
    ] = None,
    device: options.Device = "cpu",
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
    learns a prior, which serves any operator; with --matrix and --noise-variance too, a network.
    From --matrix and --measurements it learns a prior with no examples at all. Beside a recipe,
    those options replace the recipe's own.
    """
    automatic = recipe is None and bool(signals or measurements)
    if measurements and not signals and not automatic:
        raise InputError("Beside a recipe, --measurements needs --signals: the true x of each.")
    if (channels or window) and not (automatic and signals and not measurements):
        raise InputError(
            "--window and --channels go with --signals, and no recipe or measurements."
        )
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

    from unrolled_vamp.io.arrays import split_spec
    from unrolled_vamp.training import read_recipe
    from unrolled_vamp.training.recipes.changes import Changes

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
        source = split_spec(signals or measurements or "")[0]
        start = _automatic(changes, channels, window)
    else:
        plan = read_recipe(recipe or "lvamp", changes)
        source, start = Path(recipe or "lvamp"), plan.train
        seed = plan.seed if seed is None else seed
    _run(
        start,
        out,
        source.stem,
        resume,
        seed=seed or 0,
        device=device,
        devices=devices,
        nodes=nodes,
        activation_checkpointing=activation_checkpointing,
        compile=compile,
        progress=progress,
    )


def train_pictures(
    folder: Annotated[
        Path,
        typer.Argument(help="Pictures, or real or complex arrays. Every fifth validates."),
    ],
    operator: Annotated[
        list[Family] | None,
        typer.Option(case_sensitive=False, help="Train for this kind only. Repeat for several."),
    ] = None,
    axes: Annotated[
        str | None, typer.Option(help="The arrays' axes, such as y,x,slice, if not slice,y,x.")
    ] = None,
    model: Annotated[str, typer.Option(help="The checkpoint to start from.")] = "image",
    out: Out = None,
    resume: Resume = False,
    steps: Annotated[int, typer.Option(min=1, help="Optimizer steps.")] = 200,
    batch_size: Annotated[int, typer.Option(min=1, help="Patches in a step.")] = 4,
    size: Annotated[int, typer.Option(min=16, max=512, help="The side of a patch.")] = 66,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    progress: Annotated[bool, typer.Option(help="Show the progress bar.")] = True,
) -> None:
    """Adapt the network for pictures to a folder of your own, and write OUT/model.safetensors."""
    from unrolled_vamp.cli.scans import load_image_network
    from unrolled_vamp.tasks.imaging.training.losses import PictureReconstruction
    from unrolled_vamp.tasks.imaging.training.pictures import PictureData
    from unrolled_vamp.training import Stage, fit

    net = load_image_network(model, device).requires_grad_()
    chosen: dict[str, Any] = {"operators": {str(f): 1.0 for f in operator}} if operator else {}
    data = PictureData(
        folder=expand_home(folder), axes=axes, size=size, validation_size=batch_size, **chosen
    )
    stage = Stage(
        steps=steps,
        batch_size=batch_size,
        loss=PictureReconstruction(),
        learning_rate=1e-3,
        learning_rates={"denoiser": 2e-5},  # The trained U-Net is only fine-tuned.
    )
    start = functools.partial(fit, net, data, stage)
    _run(start, out, data.folder.resolve().name, resume, seed=seed, progress=progress)


def _automatic(files: Any, channels: bool, window: int | None) -> Callable[..., Any]:
    """The function that trains on the user's files with no recipe. It takes `fit`'s options."""
    from unrolled_vamp.cli.recordings import read_recording
    from unrolled_vamp.core.checks import check_finite
    from unrolled_vamp.io.arrays import read_matrix, read_signals
    from unrolled_vamp.tasks.signals.training.learning import learning_run

    matrix = read_matrix(files.matrix) if files.matrix else None
    x = y = None
    if window is not None:
        x = read_recording(files.signals, files.layout)
    elif files.signals:
        x = _read_examples(files.signals, None if matrix is None else matrix.shape[1], files.layout)
    if files.measurements and matrix is not None:
        y = check_finite(
            files.measurements, read_signals(files.measurements, len(matrix), files.layout)
        )
    noise, steps, depth = files.noise_variance, files.steps, files.depth
    return lambda **settings: learning_run(
        x, y, matrix, noise, steps, True, cast(Any, settings), depth, channels, window
    )


def _read_examples(spec: str, length: int | None, layout: str | None) -> Any:
    """A file's example signals (count, *shape), of ``length`` entries each if that is known."""
    import numpy as np

    from unrolled_vamp.cli.recordings import refuse_a_recording
    from unrolled_vamp.core.checks import check_finite
    from unrolled_vamp.io.arrays import orient, read_described
    from unrolled_vamp.io.arrays.variables import describe_shape

    x, name = read_described(spec, length)
    if layout is None and length is None:
        refuse_a_recording(spec, x)
        print(
            f"Note: read {len(x):,} signals of {describe_shape(x.shape[1:])} entries. If they lie "
            "along the last axis, give --layout columns. If this is a recording, give --window.",
            file=sys.stderr,
        )
    check_finite(spec, x)
    if length is not None and (x.ndim < 3 or math.prod(x.shape[1:]) != length):
        return orient(x, length, layout, name)
    return np.moveaxis(x, -1, 0) if layout == "columns" else x


def _run(
    start: Callable[..., Any], out: Path | None, name: str, resume: bool, **settings: Any
) -> None:
    """Train in the folder ``out`` or a new one, and report. If it stops, say how to go on."""
    from unrolled_vamp.training.run.folder import holds_a_run

    if resume and out is None:
        raise InputError("--resume needs --out: the folder of the run to continue.")
    folder = _fresh_folder(name) if out is None else expand_home(out)
    try:
        run = start(folder=folder, resume=resume, **settings)
    except (KeyboardInterrupt, SystemExit, OSError):
        if holds_a_run(folder):
            again = f"--out {shlex.quote(str(folder))} --resume" if out is None else "--resume"
            print(f"Stopped. To go on, run the same command with {again}", file=sys.stderr)
        raise
    finally:
        if out is None:
            with contextlib.suppress(OSError):  # This removes the folders only if they are empty.
                folder.rmdir()
                folder.parent.rmdir()
    if run.path is not None:  # Of several processes, only the one that saved the model reports.
        _report(run)


def _fresh_folder(name: str) -> Path:
    """Make runs/NAME-1, or the next that is free. Making it reserves it against other runs."""
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (folder := Path("runs", f"{name}-{number}")).mkdir()
            break
    return folder


def _report(run: Any) -> None:
    """Print what came of a run, and the command that checks or uses its model."""
    from unrolled_vamp.networks.base import Network

    recipe, path = run.network.recipe, shlex.quote(str(run.path))
    error_name = recipe["result"]["error_name"]
    if isinstance(run.network, Network):
        layers = range(1, run.network.depth + 1)[-len(run.nmse_db) :]
        columns = {"layer": layers, "untrained": run.untrained_nmse_db, "trained": run.nmse_db}
        print_table(columns, f"Validation {error_name} (dB)")
        check = _CHECKED_BY.get(type(run.network).__name__, "evaluate")
        advice = f"Check it with: unrolled-vamp {check} {path}"
    else:
        print(f"{recipe['choice']}: the {error_name} is {run.nmse_db[-1]:.1f} dB.")
        advice = f"Use it with: unrolled-vamp reconstruct Y --model {path} --matrix A --out X"
        advice += "\nWithout --matrix, Y is the signal itself, with noise, and NaN in its gaps."
    if run.skipped:
        warn(
            f"{run.skipped} steps had no finite gradient and were skipped. Lower the learning rate."
        )
    if error_name == "NMSE" and not run.nmse_db[-1] < 0:
        warn("This model does no better than a guess of zero. Check the matrix, data and noise.")
    elif recipe["stages"] and run.nmse_db == run.untrained_nmse_db:
        print("No training step improved on the starting model, so that is the one saved.")
    print(f"Saved {run.path}", advice, sep="\n")
