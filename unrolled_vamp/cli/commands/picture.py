"""``unrolled-vamp picture``."""

import enum
import functools
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from unrolled_vamp.cli.console import print_json, print_table, warn
from unrolled_vamp.cli.options import (
    DeviceOption,
    JsonOption,
    PlotOption,
    SeedOption,
    plot_path,
    usable_device,
)
from unrolled_vamp.cli.progress import following
from unrolled_vamp.cli.scan_files import is_picture, read_kernel
from unrolled_vamp.cli.scans import load_image_network
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.atomic import atomic_write

if TYPE_CHECKING:
    from torch import Tensor

    from unrolled_vamp.operators.base import Operator

_BLOCK = 33
_MOST_PIXELS = 2**21  # A larger picture is measured in tiles.


class Kind(enum.StrEnum):
    """How the picture is measured."""

    dct = "dct"
    hadamard = "hadamard"
    blocks = "blocks"
    fourier = "fourier"
    cartesian = "cartesian"
    pixels = "pixels"
    blur = "blur"
    motion = "motion"


_BLURS, _SCRAMBLES = (Kind.blur, Kind.motion), (Kind.dct, Kind.hadamard)
_FOURIER = (Kind.fourier, Kind.cartesian)


def picture(
    file: Annotated[Path, typer.Argument(help="A picture: PNG, JPEG, TIFF, BMP, ...")],
    operator: Annotated[
        Kind, typer.Option(case_sensitive=False, help="How to measure it.")
    ] = Kind.dct,
    ratio: Annotated[
        float | None, typer.Option(help="Measurements per pixel. By default 0.25.")
    ] = None,
    width: Annotated[
        float | None,
        typer.Option(help="In pixels: a blur's deviation (1.6), or a motion's length (15)."),
    ] = None,
    pattern: Annotated[
        str | None,
        typer.Option(
            help="A picture or array file with your own mask (pixels; fourier, with DC at [0, 0]), "
            "kernel (blur) or matrix (blocks)."
        ),
    ] = None,
    noise_variance: Annotated[
        float, typer.Option(help="The variance of each measurement's noise. White is 1.")
    ] = 1e-4,
    grey: Annotated[bool, typer.Option("--grey", help="Drop the colours first.")] = False,
    model: Annotated[str, typer.Option(help="A checkpoint or a shipped name.")] = "image",
    out: Annotated[Path | None, typer.Option(help="A file for the recovered picture.")] = None,
    plot: PlotOption = None,
    seed: SeedOption = 0,
    device: DeviceOption = "cpu",
    as_json: JsonOption = False,
) -> None:
    """Simulate measurements of a picture, recover it, and draw both with the PSNR."""
    import torch

    from unrolled_vamp.cli.picture_plots import psnr, shown, side_by_side
    from unrolled_vamp.cli.plots import save_figure
    from unrolled_vamp.core.checks import check_number
    from unrolled_vamp.core.tensors import seeded
    from unrolled_vamp.io.pictures import check_picture_path, read_picture, write_picture
    from unrolled_vamp.tasks.imaging.scans.pieces import TILE, tiles

    plot, place = plot_path(plot, f"{file.stem}-{operator}"), usable_device(device)
    deviation = math.sqrt(check_number("--noise-variance", noise_variance, low=0))
    x = torch.from_numpy(read_picture(file, grey))
    if out is not None:
        out = check_picture_path(out, tones="colour" if x.ndim == 3 else "grey")
        if out.resolve() == plot.resolve():
            raise InputError("--out and --plot name the same file. Give each its own.")
    if x.min() < 0 or x.max() > 1:
        raise InputError(
            f"{file} holds values from {x.min():g} to {x.max():g}. Scale it to [0, 1]."
        )
    _check_options(operator, ratio, width, pattern)
    size, values = x.shape[-2:], _read_pattern(pattern, operator, x.shape[-2:]) if pattern else None
    block = _BLOCK if values is None else math.isqrt(values.shape[-1])
    # A mask of frequencies is for the whole picture.
    is_whole = math.prod(size) <= _MOST_PIXELS or (pattern and operator in _FOURIER)
    places = tiles(size, max(size) if is_whole else TILE, block if operator is Kind.blocks else 1)
    net, noises = load_image_network(model, place), seeded(seed, "noise")
    sensor_for = functools.lru_cache(4)(
        lambda shape, values: _operator(operator, shape, ratio, width, values, seed).to(place)
    )
    estimate, adjoint = torch.empty_like(x), torch.empty_like(x)
    with torch.no_grad(), following(net, len(places)) as each:
        for tile in each(places):
            own = values[tile] if values is not None and operator is Kind.pixels else values
            sensor = sensor_for(x[..., *tile].shape[-2:], own)
            y = sensor(x[..., *tile].to(place))
            y = y + deviation * torch.randn(y.shape, generator=noises, dtype=y.dtype).to(place)
            recovered = (net.colour if x.ndim == 3 else net)(y, sensor, noise_variance)
            estimate[..., *tile], adjoint[..., *tile] = shown(recovered), shown(sensor.adjoint(y))
    scores = {"adjoint_psnr_db": psnr(adjoint, x), "psnr_db": psnr(estimate, x)}
    if not scores["psnr_db"] > scores["adjoint_psnr_db"]:
        warn("The recovered picture is no better than the adjoint.")
    with atomic_write(plot) as temporary:  # Both files or neither: one would block the next try.
        save_figure(side_by_side(x, {"adjoint": adjoint, "recovered": estimate}), temporary)
        if out is not None:
            write_picture(out, estimate)
    if as_json:
        print_json(scores | {"plot": str(plot)})
    else:
        print_table({"": ["adjoint", "recovered"], "PSNR (dB)": list(scores.values())})
        print(f"Saved {plot}" + (f" and {out}" if out else ""))


def _check_options(kind: Kind, ratio: float | None, width: float | None, file: str | None) -> None:
    unused = {
        "--ratio": ratio is not None and (kind in _BLURS or file),
        "--width": width is not None and (kind not in _BLURS or file),
        "--pattern": file and kind in _SCRAMBLES,
    }
    for option in filter(unused.get, unused):
        source = " with --pattern" if file and option != "--pattern" else ""
        raise InputError(f"{option} does not apply to --operator {kind}{source}.")


def _operator(
    kind: Kind,
    shape: tuple[int, ...],
    ratio: float | None,
    width: float | None,
    pattern: "Tensor | None",
    seed: int,
) -> "Operator":
    from unrolled_vamp.core.checks import check_positive
    from unrolled_vamp.operators.random.ensembles import RowOrthogonal
    from unrolled_vamp.operators.transforms import patterns
    from unrolled_vamp.operators.transforms.blockwise import Blockwise
    from unrolled_vamp.operators.transforms.fourier import Convolution, MaskedFourier
    from unrolled_vamp.operators.transforms.mask import Mask
    from unrolled_vamp.operators.transforms.scrambled import ScrambledDCT, ScrambledHadamard

    ratio = check_positive("--ratio", 0.25 if ratio is None else ratio, high=1)
    if kind in _SCRAMBLES:
        return (ScrambledDCT if kind is Kind.dct else ScrambledHadamard)(shape, ratio, seed)
    if kind is Kind.blocks:
        if pattern is None:
            rows = max(1, round(ratio * _BLOCK**2))
            pattern = RowOrthogonal(rows, _BLOCK**2).sample(seed) * ratio**0.5
        return Blockwise(pattern, math.isqrt(pattern.shape[1]), shape)
    if kind in _BLURS:
        if pattern is None and kind is Kind.blur:
            pattern = patterns.gaussian_kernel(1.6 if width is None else width)
        elif pattern is None:
            pattern = patterns.motion_kernel(15 if width is None else width, angle=30)
        return Convolution(pattern, shape)
    draw = {Kind.fourier: patterns.variable_density_mask, Kind.cartesian: patterns.cartesian_mask}
    mask = draw.get(kind, patterns.random_mask)(shape, ratio, seed) if pattern is None else pattern
    return Mask(mask) if kind is Kind.pixels else MaskedFourier(mask, real=True)


def _read_pattern(file: str, kind: Kind, shape: tuple[int, ...]) -> "Tensor":
    from unrolled_vamp.core.tensors import as_tensor
    from unrolled_vamp.io.arrays import read_matrix
    from unrolled_vamp.io.pictures import read_picture

    if kind in _BLURS:
        return as_tensor(read_kernel(file))
    values = as_tensor(read_picture(file, grey=True) if is_picture(file) else read_matrix(file))
    if values.is_complex() or not values.any():
        raise InputError(f"{file} must hold real numbers, not all of them zero.")
    if kind is Kind.blocks:
        return values
    if values.shape != shape:
        raise InputError(
            f"The mask {file} is {tuple(values.shape)}, but the picture {tuple(shape)}."
        )
    return values > values.max() / 2 if is_picture(file) else values
