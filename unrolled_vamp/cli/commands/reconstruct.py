"""``unrolled-vamp reconstruct``: signals or pictures from a file of measurements."""

import contextlib
import csv
import enum
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from unrolled_vamp.cli import options
from unrolled_vamp.cli.console import print_reconstruction
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.atomic import atomic_write

if TYPE_CHECKING:
    from unrolled_vamp.cli.job import Job

Instrument = enum.StrEnum("Instrument", "mri ct blur noise")
Encoding = enum.StrEnum("Encoding", "srgb linear")

_RECORDING = "a learned prior alone"
# The options that apply to only some kinds of measurements, and what each goes with.
_GOES_WITH = {
    "maps": ["--operator mri"],
    **{
        name: ["--operator ct"] for name in ("angles", "centre", "white", "dark", "source_distance")
    },
    **{name: ["--operator blur"] for name in ("kernel", "correlate", "encoding")},
    "keep_measured": ["--operator", "--shape"],
    "axes": ["--operator"],
    "shape": ["--matrix"],
    "matrix": ["signals", "--shape"],
    "layout": ["signals", "--shape", _RECORDING],
    **{name: ["signals"] for name in ("prior", "basis", "details")},
}


def reconstruct(
    context: typer.Context,
    measurements: Annotated[
        str, typer.Argument(help="The file that holds y; FILE:NAME picks one of its variables.")
    ],
    out: Annotated[
        Path, typer.Option(help="The estimates: .npy, .npz, .mat, .h5, .cfl, .csv or a picture.")
    ],
    model: Annotated[
        str | None, typer.Option(help="A checkpoint, a run's folder, or a shipped name.")
    ] = None,
    matrix: Annotated[
        str | None, typer.Option(help="The file that holds A. Alone, it needs nothing else.")
    ] = None,
    prior: Annotated[
        str | None, typer.Option(help="What to fit without a model: auto, sparse or mixture.")
    ] = None,
    basis: Annotated[
        str | None, typer.Option(help="Where x is sparse: dct, a wavelet such as db4, or a file.")
    ] = None,
    noise_variance: Annotated[
        float | None, options.noise_option("The noise variance, if you know it.")
    ] = None,
    weights: Annotated[
        str | None,
        typer.Option(help="The file of weights w, laid out as y or shared: yᵢ has noise σ²/wᵢ."),
    ] = None,
    details: Annotated[
        Path | None,
        typer.Option(
            help="For signals: also write each verdict (.csv), or every result (.npz, .mat)."
        ),
    ] = None,
    operator: Annotated[
        Instrument | None,
        typer.Option(case_sensitive=False, help="For k-space, a sinogram or a photograph."),
    ] = None,
    axes: Annotated[
        str | None,
        typer.Option(
            help="The array's axes, if they are not in its format's order or the standard one: "
            "slice,coil,y,x for mri; slice,angle,detector for ct; slice,colour,y,x for others."
        ),
    ] = None,
    maps: Annotated[
        str | None, typer.Option(help="mri: the coils' sensitivities. By default they are found.")
    ] = None,
    angles: Annotated[str | None, typer.Option(help="ct: the file of the views' angles.")] = None,
    centre: Annotated[
        float | None,
        typer.Option(help="ct: the detector under the axis of rotation. By default it is found."),
    ] = None,
    white: Annotated[
        str | None,
        typer.Option(help="ct: for counts, the file of the open beam's; or air, to read the ends."),
    ] = None,
    dark: Annotated[
        str | None, typer.Option(help="ct: the file of the counts with the beam off.")
    ] = None,
    source_distance: Annotated[
        float | None, typer.Option(help="ct: for a fan beam, the pixels from source to axis.")
    ] = None,
    kernel: Annotated[str | None, typer.Option(help="blur: a picture or an array of it.")] = None,
    correlate: Annotated[
        bool | None,
        typer.Option(
            "--correlate/--convolve",
            help="blur: how the kernel applies. By default it is convolved, and checked.",
        ),
    ] = None,
    encoding: Annotated[
        Encoding | None,
        typer.Option(
            case_sensitive=False,
            help="blur: how the blurred light was stored. By default an array is linear, and both "
            "are tried on a picture file.",
        ),
    ] = None,
    keep_measured: Annotated[
        bool | None,
        typer.Option("--keep-measured", help="Make the picture agree with y, noise included."),
    ] = None,
    shape: Annotated[
        str | None, typer.Option(help="Such as 64x64: x is a picture, and --matrix its patterns.")
    ] = None,
    error_map: Annotated[
        Path | None, typer.Option(help="Also write each entry's predicted squared error.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from where the same job was stopped.")
    ] = False,
    layout: options.SignalLayout = None,
    device: options.Device = "cpu",
    as_json: options.Json = False,
) -> None:
    """Recover signals or pictures from measurements, and say how far to trust them.

    With a learned prior as --model and no --matrix, the file is a recording of any length. Its gaps
    (NaN or empty cells) are filled, and its noise is removed. Under torchrun, the ranks share the
    work.
    """
    from unrolled_vamp.cli.job import running

    task = "--matrix and --shape" if shape is not None else "signals"
    task = f"--operator {operator}" if operator else task
    if task == "signals" and model is not None and matrix is None:
        from unrolled_vamp.cli.recordings import fill_recording, holds_a_prior

        task = _RECORDING if holds_a_prior(model) else task
    for name, owners in _GOES_WITH.items():
        if context.params[name] is not None and not any(owner in task for owner in owners):
            raise InputError(
                f"--{name.replace('_', '-')} does not go with {task}. It goes with "
                f"{' or '.join(owners)}."
            )
    with running(context.params) as job:
        if task == "signals":
            _reconstruct_signals(context.params, out, details, job)
        elif task == _RECORDING:
            fill_recording(context.params, job)
        else:
            from unrolled_vamp.cli.scans import reconstruct_pictures

            job.shows_progress = False  # A scan shows its own, layer by layer.
            reconstruct_pictures(context.params, out, error_map, job)


def _reconstruct_signals(
    given: Mapping[str, Any], out: Path, details: Path | None, job: "Job"
) -> None:
    """Check all that can be checked, recover the signals, write all files or none, report."""
    from unrolled_vamp.cli.signals import from_matrix, from_model, read_weights, solve_in_chunks
    from unrolled_vamp.io.arrays.writing import check_fits, check_writable, write_array

    out, suffix = check_writable(out), details and details.suffix.lower()
    details = details and check_writable(details)
    if details and suffix not in (".csv", ".npz", ".mat"):
        raise InputError("--details must be a .csv, .npz or .mat file.")
    files = {"estimate": out}
    files |= {"variance": check_writable(given["error_map"])} if given["error_map"] else {}
    paths = [path.resolve() for path in (*files.values(), details) if path]
    if len(set(paths)) < len(paths):
        raise InputError("--details and --error-map must each name a file other than --out.")
    if given["model"] is None and given["matrix"] is None:
        raise InputError("Give --matrix FILE, --model with a trained model, or --operator.")
    if given["model"] is not None and (given["prior"] or given["basis"]):
        raise InputError("--prior and --basis go with --matrix alone: a model has its own prior.")
    y, solve, operator, undetermined = (from_model if given["model"] else from_matrix)(given, job)
    for path in paths:
        check_fits(path, y.nbytes // operator.rows * operator.columns)

    weights = read_weights(given, y, operator.output_shape)
    kept = None if suffix in (".npz", ".mat") else files
    results = solve_in_chunks(solve, operator, y, weights, given["device"], kept, job)
    with contextlib.ExitStack() as stack:  # All files or none: one would block the next try.
        for name, path in files.items():
            write_array(stack.enter_context(atomic_write(path)), results[name])
        if details:
            _write_details(details, results, undetermined)
    _report(results, out, undetermined, given["as_json"])


def _write_details(path: Path, results: dict[str, Any], undetermined: list[int]) -> None:
    """Write every result to a .npz or .mat file, or a row for each signal to a .csv file."""
    import numpy as np

    from unrolled_vamp.cli.signals import PER_SIGNAL
    from unrolled_vamp.evaluation.verdict import Verdict
    from unrolled_vamp.io.arrays import write_arrays

    reliable = results["verdict"] == Verdict.RELIABLE
    if path.suffix.lower() != ".csv":
        mask = np.isin(np.arange(results["estimate"].shape[-1]), undetermined)
        write_arrays(path, results | {"reliable": reliable, "undetermined": mask})
        return
    columns = {"signal": range(1, reliable.size + 1), "reliable": np.ravel(reliable)}
    columns |= {name: results[name].ravel() for name in PER_SIGNAL if name in results}
    columns["reason"] = [Verdict(code).reason for code in columns.pop("verdict")]
    with (
        atomic_write(path) as temporary,
        temporary.open("w", encoding="utf-8", newline="") as stream,
    ):
        csv.writer(stream).writerows([columns, *zip(*columns.values(), strict=True)])


def _report(results: dict[str, Any], out: Path, undetermined: list[int], as_json: bool) -> None:
    """Print where the estimates are, their predicted error, and which of them to distrust."""
    import torch

    from unrolled_vamp.evaluation.result import describe_weights
    from unrolled_vamp.evaluation.verdict import summarize
    from unrolled_vamp.io.arrays.variables import describe_shape

    verdicts = torch.from_numpy(results["verdict"]).flatten()
    predicted_db = 10 * torch.from_numpy(results["predicted_nmse"]).flatten().log10()
    counts = {name: int(results[name].sum()) for name in ("missing", "set_aside")}
    print_reconstruction(
        [
            f"Wrote {out}: {describe_shape(results['estimate'].shape)}, one signal a row.",
            f"Predicted NMSE: median {predicted_db.median():.1f} dB.",
            *describe_weights(*counts.values()),
            summarize(verdicts, first=1),
        ],
        {
            "out": str(out),
            "signals": len(verdicts),
            "predicted_nmse_db": predicted_db.tolist(),
            "undetermined": undetermined,
            **counts,
        },
        verdicts,
        as_json,
    )
