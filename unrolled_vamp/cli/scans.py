"""How ``reconstruct`` and ``picture`` recover pictures, and how ``reconstruct`` writes them."""

import contextlib
import functools
import itertools
import math
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import Progress

from unrolled_vamp.cli.console import print_reconstruction
from unrolled_vamp.cli.scan_files import read_scan
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.runner import Runner
from unrolled_vamp.evaluation.result import describe_weights
from unrolled_vamp.evaluation.verdict import summarize
from unrolled_vamp.io.arrays import split_spec, write_array
from unrolled_vamp.io.arrays.variables import describe_shape
from unrolled_vamp.io.arrays.writing import WRITTEN_FORMATS, check_fits, check_writable
from unrolled_vamp.io.atomic import atomic_write
from unrolled_vamp.io.checkpoint import load
from unrolled_vamp.io.conventions import Axes
from unrolled_vamp.io.pictures import check_picture_path, is_picture, write_picture
from unrolled_vamp.tasks.imaging.network import ImageNetwork
from unrolled_vamp.tasks.imaging.scans.pieces import Pictures, Scan, recover

_SECONDS_BETWEEN_LINES = 5.0  # Of progress, where standard error is no terminal.


def load_image_network(model: str, device: str) -> ImageNetwork:
    """The checkpoint's network, if it is one for pictures."""
    network = load(model, device)
    if not isinstance(network, ImageNetwork):
        raise InputError(f"{model} is not a network for pictures. Leave --model out.")
    return network


def recover_with_progress(
    network: ImageNetwork,
    scan: Scan,
    noise_variance: float | None,
    device: str,
    runner: Runner | None = None,
) -> Pictures:
    """:func:`recover`, with its progress on standard error: a bar, or else a line now and then.

    One piece can take minutes, so the progress advances with each layer.
    """
    console, printed, running = Console(stderr=True), -math.inf, runner or Runner()
    bar = Progress(console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("Reconstructing", total=1)

    def show(share: float) -> None:
        nonlocal printed
        bar.update(task, completed=share)
        if bar.disable and (share == 1 or time.monotonic() - printed > _SECONDS_BETWEEN_LINES):
            printed = time.monotonic()
            print(f"Reconstructing: {round(100 * share, 1):g}%", file=sys.stderr, flush=True)

    def show_layer(index: int, *_: Any) -> None:
        show((running.done + index / network.depth) / len(scan.pieces))

    with bar, contextlib.ExitStack() as hooks:
        for name, index in itertools.product(network.stacks, range(network.depth)):
            hook = functools.partial(show_layer, index)
            hooks.enter_context(getattr(network, name)[index].register_forward_pre_hook(hook))
        pictures = recover(network, scan, noise_variance, device, running)
        show(1)
    return pictures


def reconstruct_pictures(
    options: Mapping[str, Any], out: Path, error_map: Path | None, runner: Runner
) -> None:
    """Check all that can be checked, recover the scan, write both files or neither, and report."""
    paths = [_writable(path) for path in (out, error_map) if path is not None]
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("--out and --error-map name the same file. Give each its own.")
    source, given, device = options["measurements"], options["noise_variance"], options["device"]
    network = load_image_network(options["model"] or "image", device)
    scan = read_scan(options, network)._replace(keeps_measured=bool(options["keep_measured"]))
    for path in paths:
        _check_holds(path, scan)
    if not options["as_json"]:
        print(f"Read {scan.description}.", flush=True)
    pictures = recover_with_progress(network, scan, given, device, runner)
    estimate, variance, noise, verdicts, missing, set_aside = pictures

    # A photograph keeps its own white, so that it is as bright as it was.
    white = 1.0 if options["operator"] in ("blur", "noise") and is_picture(source) else None
    bart_axes = scan.axes if split_spec(source)[0].suffix.lower() == ".cfl" else None
    with contextlib.ExitStack() as files:
        written = [
            f"Wrote {path}{_write(files.enter_context(atomic_write(path)), *content, bart_axes)}."
            for path, content in zip(
                paths, [("x", estimate, white), ("variance", variance, None)], strict=False
            )
        ]
    peak, error = white or _peak(estimate), float(variance.mean(dtype=np.float64))
    psnr = 10 * math.log10(peak**2 / error) if error else math.inf
    noise, verdicts = noise if given is None else given, verdicts.flatten()
    print_reconstruction(
        [
            f"Noise variance: {noise:.3g}, "
            f"{'found from the data' if given is None else 'as given'}.",
            *describe_weights(missing, set_aside),
            f"Predicted PSNR: {psnr:.1f} dB, for a peak of {peak:.3g}.",
            *written,
            summarize(verdicts, first=1) if verdicts.any() else None,
            scan.advice if verdicts.any() or set_aside else None,
        ],
        {
            **dict(zip(("out", "error_map"), map(str, paths), strict=False)),
            "shape": estimate.shape,
            "noise_variance": noise,
            "predicted_psnr_db": psnr,
            "peak": peak,
            "missing": missing,
            "set_aside": set_aside,
        },
        verdicts,
        options["as_json"],
    )


def _writable(path: Path) -> Path:
    """The path, if a picture or an array can be written there."""
    if not is_picture(path) and path.suffix.lower() not in WRITTEN_FORMATS:
        raise InputError(
            f"Cannot write {path}. End its name in {', '.join(WRITTEN_FORMATS)}, or in a picture's "
            "suffix, such as .png."
        )
    return check_picture_path(path, tones="grey") if is_picture(path) else check_writable(path)


def _check_holds(path: Path, scan: Scan) -> None:
    """Refuse a format that cannot hold the scan's pictures."""
    count = math.prod(scan.stack)
    if not is_picture(path):
        check_fits(path, count * math.prod(scan.shape) * (8 if scan.is_complex else 4))
    elif count > 1:
        raise InputError(
            f"{path} holds one picture, but there are {count:,}. End its name in .npy."
        )
    else:
        check_picture_path(path, tones="colour" if len(scan.shape) == 3 else "grey")


def _peak(pictures: np.ndarray) -> float:
    """The largest magnitude, found without a copy of the whole array, or 1 if all are 0."""
    return float(max(abs(part).max() for part in pictures)) or 1.0


def _write(
    path: Path, name: str, values: np.ndarray, white: float | None, bart_axes: Axes | None
) -> str:
    """Write the estimate "x" or its "variance", and return the words that describe the file."""
    if is_picture(path):
        values = values**0.5 if name == "variance" else values
        picture = np.nan_to_num(abs(values) if np.iscomplexobj(values) else values).squeeze()
        # A picture that seems to be scaled to [0, 1] keeps that scale.
        white = white or (1.0 if 0.4 < np.quantile(picture, 0.99) < 1.1 else _peak(picture))
        write_picture(path, (picture / white).clip(0, 1))
        return f", in which white is {'a predicted error of ' * (name == 'variance')}{white:.3g}"
    if path.suffix.lower() == ".cfl":
        # BART has the picture's axes first. From BART's k-space, each axis keeps its dimension.
        places = (
            [axis for axis in bart_axes.positions(("y", "x")) if bart_axes.names[axis] != "coil"]
            if bart_axes
            else [*range(2, values.ndim), 0, 1]
        )
        values = np.expand_dims(values, tuple(range(values.ndim, max(places) + 1)))
        values = np.moveaxis(values, range(len(places)), places)
    write_array(path, values, name)
    return f": {describe_shape(values.shape)}"
