"""``unrolled-vamp train-pictures``."""

import enum
from pathlib import Path
from typing import Annotated, Any

import typer

from unrolled_vamp.cli.commands.train import report, run_folder
from unrolled_vamp.cli.options import DeviceOption, SeedOption, usable_device
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.atomic import expand_home


class Family(enum.StrEnum):
    """A kind of operator to train for."""

    scrambled = "scrambled"
    blocks = "blocks"
    fourier = "fourier"
    blur = "blur"
    pixels = "pixels"
    mri = "mri"
    ct = "ct"


def train_pictures(
    folder: Annotated[
        Path,
        typer.Argument(help="Pictures, or real or complex arrays. Every fifth validates."),
    ],
    operator: Annotated[
        list[Family] | None,
        typer.Option(case_sensitive=False, help="Train for this kind only. Repeat for several."),
    ] = None,
    model: Annotated[str, typer.Option(help="The checkpoint to start from.")] = "image",
    out: Annotated[
        Path | None, typer.Option(help="The run's folder. By default a new one under runs/.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the run that this command began in --out.")
    ] = False,
    steps: Annotated[int, typer.Option(min=1, help="Optimizer steps.")] = 200,
    batch_size: Annotated[int, typer.Option(min=1, help="Patches in a step.")] = 4,
    size: Annotated[int, typer.Option(min=16, max=512, help="The side of a patch.")] = 66,
    seed: SeedOption = 0,
    device: DeviceOption = "cpu",
    progress: Annotated[bool, typer.Option(help="Show the progress bar.")] = True,
) -> None:
    """Adapt the network for pictures to a folder of your own, and write OUT/model.safetensors."""
    if resume and out is None:
        raise InputError("--resume needs --out: the folder of the run to continue.")

    from unrolled_vamp.io.checkpoint import load
    from unrolled_vamp.tasks.imaging.network import ImageNetwork
    from unrolled_vamp.tasks.imaging.training.losses import PictureReconstruction
    from unrolled_vamp.tasks.imaging.training.pictures import PictureData
    from unrolled_vamp.training import Stage, fit

    folder = expand_home(folder)
    net = load(model, usable_device(device)).requires_grad_()
    if not isinstance(net, ImageNetwork):
        raise InputError(f"{model} is not a network for pictures. Leave --model out.")
    chosen: dict[str, Any] = {"operators": {str(f): 1.0 for f in operator}} if operator else {}
    data = PictureData(folder=folder, size=size, validation_size=batch_size, **chosen)
    stage = Stage(
        steps=steps,
        batch_size=batch_size,
        loss=PictureReconstruction(),
        learning_rate=1e-3,
        learning_rates={"denoiser": 2e-5},
    )
    with run_folder(out, folder.resolve().name) as place:
        run = fit(net, data, stage, folder=place, seed=seed, resume=resume, progress=progress)
    assert run.path is not None
    report(run, run.path)
