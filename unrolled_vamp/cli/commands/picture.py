"""``unrolled-vamp picture``."""

import contextlib
import enum
import functools
import math
from pathlib import Path
from typing import Annotated, Any

import typer

from unrolled_vamp.cli import options
from unrolled_vamp.cli.console import warn
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.atomic import atomic_write

_BLOCK = 33  # The side of a block in the literature on compressed sensing of pictures.
_MOST_PIXELS = 2**21  # A larger picture is measured in tiles, to bound the memory.

Kind = enum.StrEnum("Kind", "dct hadamard blocks fourier cartesian pixels blur motion")
_BLURS, _SCRAMBLED = (Kind.blur, Kind.motion), (Kind.dct, Kind.hadamard)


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
        float, options.noise_option("The variance of each measurement's noise. White is 1.")
    ] = 1e-4,
    grey: Annotated[bool, typer.Option("--grey", help="Drop the colours first.")] = False,
    model: Annotated[str, typer.Option(help="A checkpoint or a shipped name.")] = "image",
    out: Annotated[Path | None, typer.Option(help="A file for the recovered picture.")] = None,
    plot: options.Plot = None,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    as_json: options.Json = False,
) -> None:
    """Simulate measurements of a picture, recover it, and draw both with the PSNR."""
    import torch

    from unrolled_vamp.cli.picture_plots import psnr, shown, side_by_side
    from unrolled_vamp.cli.plots import present
    from unrolled_vamp.cli.scans import load_image_network, recover_with_progress
    from unrolled_vamp.core.tensors import seeded
    from unrolled_vamp.io.pictures import check_picture_path, read_picture, write_picture
    from unrolled_vamp.tasks.imaging.scans.pieces import TILE, OnDemand, Piece, Scan, tiles

    plot = options.plot_path(plot, f"{file.stem}-{operator}")
    x = torch.from_numpy(read_picture(file, grey))
    out = out and check_picture_path(out, tones="colour" if x.ndim == 3 else "grey")
    if out and out.resolve() == plot.resolve():
        raise InputError("--out and --plot name the same file. Give each its own.")
    if x.min() < 0 or x.max() > 1:
        raise InputError(
            f"{file} holds values from {x.min():g} to {x.max():g}. Scale it to [0, 1]."
        )
    if pattern and (operator in _SCRAMBLED or (ratio, width) != (None, None)):
        raise InputError(
            "--pattern does not go with --ratio, --width, or --operator dct or hadamard."
        )
    if (ratio if operator in _BLURS else width) is not None:
        raise InputError(
            f"--{'ratio' if operator in _BLURS else 'width'} does not apply to "
            f"--operator {operator}."
        )
    size, values = x.shape[-2:], _read_pattern(pattern, operator, x.shape[-2:]) if pattern else None
    block = _BLOCK if values is None else math.isqrt(values.shape[-1])
    # The user's mask of frequencies cannot be cut into tiles.
    is_whole = math.prod(size) <= _MOST_PIXELS or (pattern and operator in ("fourier", "cartesian"))
    places = tiles(size, max(size) if is_whole else TILE, block if operator is Kind.blocks else 1)
    # Tiles have at most four shapes, and those of one shape share an operator.
    sensor_for = functools.lru_cache(4)(functools.partial(_operator, operator, ratio, width, seed))
    adjoint, generator = torch.empty_like(x), seeded(seed, "noise")

    def measure(tile: tuple[Any, ...]) -> Piece:
        own = values[tile] if values is not None and operator is Kind.pixels else values
        sensor = sensor_for(x[..., *tile].shape[-2:], own).to(device)
        y = sensor(x[..., *tile].to(device))
        y = y + noise_variance**0.5 * torch.randn(y.shape, generator=generator, dtype=y.dtype).to(y)
        adjoint[..., *tile] = shown(sensor.adjoint(y))
        return Piece((..., *tile), y, sensor)

    scan = Scan((), x.shape, False, OnDemand(measure, places))
    result = recover_with_progress(load_image_network(model, device), scan, noise_variance, device)
    estimate = shown(torch.from_numpy(result.estimate))
    scores = {"adjoint_psnr_db": psnr(adjoint, x), "psnr_db": psnr(estimate, x)}
    if not scores["psnr_db"] > scores["adjoint_psnr_db"]:
        warn("The recovered picture is no better than the adjoint.")
    with contextlib.ExitStack() as files:  # Both files or neither: one would block the next try.
        if out:
            write_picture(files.enter_context(atomic_write(out)), estimate)
        present(
            side_by_side(x, {"adjoint": adjoint, "recovered": estimate}),
            plot,
            title=None,
            table={"": ["adjoint", "recovered"], "PSNR (dB)": list(scores.values())},
            notes=[out and f"Wrote {out}"],
            json=scores if as_json else None,
        )


def _operator(
    kind: Kind,
    ratio: float | None,
    width: float | None,
    seed: int,
    shape: tuple[int, ...],
    pattern: Any,
) -> Any:
    """The operator on pictures of this shape, with the user's ``pattern`` or a standard one."""
    from unrolled_vamp.core.checks import check_positive
    from unrolled_vamp.operators.random.ensembles import RowOrthogonal
    from unrolled_vamp.operators.transforms import patterns
    from unrolled_vamp.operators.transforms.blockwise import Blockwise
    from unrolled_vamp.operators.transforms.fourier import Convolution, MaskedFourier
    from unrolled_vamp.operators.transforms.mask import Mask
    from unrolled_vamp.operators.transforms.scrambled import ScrambledDCT, ScrambledHadamard

    ratio = check_positive("--ratio", 0.25 if ratio is None else ratio, high=1)
    if kind in _SCRAMBLED:
        return (ScrambledDCT if kind is Kind.dct else ScrambledHadamard)(shape, ratio, seed)
    if kind is Kind.blocks:
        if pattern is None:
            rows = max(1, round(ratio * _BLOCK**2))
            pattern = RowOrthogonal(rows, _BLOCK**2).sample(seed) * ratio**0.5
        return Blockwise(pattern, math.isqrt(pattern.shape[1]), shape)
    if kind in _BLURS and pattern is not None:
        return Convolution(pattern, shape)
    if kind is Kind.blur:
        return Convolution(patterns.gaussian_kernel(1.6 if width is None else width), shape)
    if kind is Kind.motion:
        return Convolution(patterns.motion_kernel(15 if width is None else width, angle=30), shape)
    draw = {Kind.fourier: patterns.variable_density_mask, Kind.cartesian: patterns.cartesian_mask}
    mask = draw.get(kind, patterns.random_mask)(shape, ratio, seed) if pattern is None else pattern
    return Mask(mask) if kind is Kind.pixels else MaskedFourier(mask, real=True)


def _read_pattern(file: str, kind: Kind, shape: tuple[int, ...]) -> Any:
    """The kernel, matrix or mask in the file of ``--pattern``, as a tensor."""
    from unrolled_vamp.cli.scan_files import read_kernel, read_values
    from unrolled_vamp.core.tensors import as_tensor
    from unrolled_vamp.io.pictures import is_picture

    values = as_tensor(read_kernel(file) if kind in _BLURS else read_values(file, "matrix"))
    if values.is_complex() or values.ndim != 2:
        raise InputError(f"{file} must hold real numbers, along two axes.")
    if kind in (*_BLURS, Kind.blocks):
        return values
    if values.shape != shape:
        raise InputError(
            f"The mask {file} is {tuple(values.shape)}, but the picture {tuple(shape)}."
        )
    return values > values.max() / 2 if is_picture(file) else values
