"""The part of ``reconstruct`` that makes pictures."""

import contextlib
import math
from pathlib import Path
from typing import TYPE_CHECKING

from unrolled_vamp.cli.console import print_json
from unrolled_vamp.cli.options import usable_device
from unrolled_vamp.cli.progress import following
from unrolled_vamp.cli.scan_files import Source, is_picture
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.atomic import atomic_write

if TYPE_CHECKING:
    import numpy as np
    import torch

    from unrolled_vamp.tasks.imaging.network import ImageNetwork
    from unrolled_vamp.tasks.imaging.scans.pieces import Pictures, Scan


def reconstruct_pictures(
    source: Source,
    out: Path,
    error_map: Path | None,
    model: str | None,
    noise_variance: float | None,
    device: str,
    as_json: bool,
) -> None:
    """Check all that can be checked, recover the scan, write both files or neither, and report."""
    from unrolled_vamp.core.checks import check_number
    from unrolled_vamp.io.arrays import split_spec
    from unrolled_vamp.tasks.imaging.scans.pieces import recover

    paths = [_writable(path) for path in (out, error_map) if path is not None]
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("--out and --error-map name the same file. Give each its own.")
    if noise_variance is not None:
        check_number("--noise-variance", noise_variance, low=0)
    place = usable_device(device)
    network, scan = load_image_network(model or "image", place), source.scan()
    for path in paths:
        _check_holds(path, scan)
    if not as_json:
        print(f"Read {scan.description}.", flush=True)
    with following(network, scan.length) as each:
        result = recover(network, scan._replace(pieces=each(scan.pieces)), noise_variance, place)

    white = 1.0 if source.operator == "blur" and is_picture(source.measurements) else None
    peak = white or _peak(result.estimate)
    is_bart = split_spec(source.measurements)[0].suffix.lower() == ".cfl"
    lines = []
    with contextlib.ExitStack() as files:
        for path, name, values in zip(paths, ("x", "variance"), result[:2], strict=False):
            temporary = files.enter_context(atomic_write(path))
            if not is_picture(path):
                shape = _store(temporary, name, values, scan.axes if is_bart else None)
                lines.append(f"Wrote {path}: {shape}.")
            elif name == "x":
                scale = _draw(temporary, values, white)
                lines.append(f"Wrote {path}, in which white is {scale:.3g}.")
            else:
                scale = _draw(temporary, values**0.5)
                lines.append(f"Wrote {path}, in which white is a predicted error of {scale:.3g}.")
    _report(result, peak, noise_variance, paths, None if as_json else lines)


def load_image_network(model: str, device: "torch.device") -> "ImageNetwork":
    from unrolled_vamp.io.checkpoint import load
    from unrolled_vamp.tasks.imaging.network import ImageNetwork

    network = load(model, device)
    if not isinstance(network, ImageNetwork):
        raise InputError(f"{model} is not a network for pictures. Leave --model out.")
    return network


def _writable(path: Path) -> Path:
    from unrolled_vamp.io.arrays.writing import WRITTEN_FORMATS, check_writable
    from unrolled_vamp.io.pictures import check_picture_path

    if is_picture(path):
        return check_picture_path(path, tones="grey")
    if path.suffix.lower() not in WRITTEN_FORMATS:
        known = ", ".join(WRITTEN_FORMATS)
        raise InputError(f"Cannot write {path}. End its name in {known}, or a picture's, as .png.")
    return check_writable(path)


def _check_holds(path: Path, scan: "Scan") -> None:
    from unrolled_vamp.io.arrays.writing import check_fits
    from unrolled_vamp.io.pictures import check_picture_path

    count = math.prod(scan.stack)
    if not is_picture(path):
        check_fits(path, count * math.prod(scan.shape) * (8 if scan.is_complex else 4))
    elif count > 1:
        raise InputError(
            f"{path} holds one picture, but there are {count:,}. End its name in .npy."
        )
    else:
        check_picture_path(path, tones="colour" if len(scan.shape) == 3 else "grey")


def _peak(pictures: "np.ndarray") -> float:
    return float(max(abs(part).max() for part in pictures)) or 1.0


def _draw(path: Path, picture: "np.ndarray", white: float | None = None) -> float:
    """Write it for viewing, and return the value that is white: the peak, or 1 if that is near."""
    import numpy as np

    from unrolled_vamp.io.pictures import write_picture

    picture = np.nan_to_num(abs(picture) if np.iscomplexobj(picture) else picture).squeeze()
    if white is None:
        white = 1.0 if 0.4 < np.quantile(picture, 0.99) < 1.1 else _peak(picture)
    write_picture(path, (picture / white).clip(0, 1))
    return white


def _store(path: Path, name: str, values: "np.ndarray", axes: tuple[int, ...] | None) -> str:
    """Write an array, and return its shape. BART's files have the picture's axes first."""
    import numpy as np

    from unrolled_vamp.io.arrays import write_array
    from unrolled_vamp.io.arrays.variables import describe_shape

    if path.suffix.lower() == ".cfl" and axes is None:
        values = np.moveaxis(values, (-2, -1), (0, 1))
    elif path.suffix.lower() == ".cfl" and axes is not None:
        spare = tuple(range(values.ndim, max(axes) + 1))
        values = np.moveaxis(np.expand_dims(values, spare), range(len(axes)), axes)
    write_array(path, values, name)
    return describe_shape(values.shape)


def _report(
    result: "Pictures", peak: float, given: float | None, paths: list[Path], lines: list[str] | None
) -> None:
    import numpy as np

    from unrolled_vamp.evaluation.verdict import Verdict, summarize

    error = float(result.variance.mean(dtype=np.float64))
    psnr = 10 * math.log10(peak**2 / error) if error else math.inf
    verdicts = result.verdicts.flatten()
    noise = result.noise_variance if given is None else given
    if lines is None:
        print_json(
            dict(zip(("out", "error_map"), map(str, paths), strict=False))
            | {"shape": result.estimate.shape, "noise_variance": noise}
            | {"predicted_psnr_db": psnr, "peak": peak, "unreliable": int(verdicts.count_nonzero())}
            | {"verdicts": [Verdict(code).name.lower() for code in verdicts.tolist()]}
        )
        return
    print(f"Noise variance: {noise:.3g}, {'found from the data' if given is None else 'as given'}.")
    print(f"Predicted PSNR: {psnr:.1f} dB, for a peak of {peak:.3g}.", *lines, sep="\n")
    if verdicts.any():
        print(summarize(verdicts, first=1))
