"""``unrolled-vamp reconstruct``: signals or pictures from a file of measurements."""

import csv
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer
from rich.console import Console
from rich.progress import track

from unrolled_vamp.cli.console import print_json, warn
from unrolled_vamp.cli.options import DeviceOption, JsonOption, LayoutOption, usable_device
from unrolled_vamp.cli.scan_files import Instrument, Source
from unrolled_vamp.cli.scans import reconstruct_pictures
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.atomic import atomic_write, expand_home

if TYPE_CHECKING:
    import numpy as np
    import torch

    from unrolled_vamp.evaluation.result import Assessment
    from unrolled_vamp.operators.base import Operator

_PER_SIGNAL = ("predicted_nmse", "verdict", "noise_variance", "iterations")


class Method(NamedTuple):
    """What recovers a chunk of signals, with the operator that gives their shapes."""

    recover: Callable[["torch.Tensor"], "Assessment"]
    shapes: "Operator"
    undetermined: list[int]


def reconstruct(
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
        float | None, typer.Option(help="The noise variance, if you know it.")
    ] = None,
    details: Annotated[
        Path | None,
        typer.Option(help="Also write each signal's verdict (.csv), or every result (.npz, .mat)."),
    ] = None,
    operator: Annotated[
        Instrument | None,
        typer.Option(case_sensitive=False, help="For k-space, a sinogram or a blurred photograph."),
    ] = None,
    maps: Annotated[
        str | None, typer.Option(help="mri: the coils' sensitivities. By default they are found.")
    ] = None,
    angles: Annotated[str | None, typer.Option(help="ct: the file of the views' angles.")] = None,
    centre: Annotated[
        float | None,
        typer.Option(help="ct: the detector under the axis of rotation. By default it is found."),
    ] = None,
    kernel: Annotated[str | None, typer.Option(help="blur: a picture or an array of it.")] = None,
    shape: Annotated[
        str | None, typer.Option(help="Such as 64x64: x is a picture, and --matrix its patterns.")
    ] = None,
    error_map: Annotated[
        Path | None, typer.Option(help="Also write each pixel's predicted squared error.")
    ] = None,
    layout: LayoutOption = None,
    device: DeviceOption = "cpu",
    as_json: JsonOption = False,
) -> None:
    """Recover signals or pictures from measurements, and say how far to trust them."""
    source = Source(measurements, operator, maps, angles, centre, kernel, matrix, shape, layout)
    source.check({"prior": prior, "basis": basis, "details": details}, error_map)
    if operator or shape is not None:
        reconstruct_pictures(source, out, error_map, model, noise_variance, device, as_json)
        return

    from unrolled_vamp.io.arrays import orient, read_described
    from unrolled_vamp.io.arrays.writing import check_fits, check_writable, write_array

    out = check_writable(out)
    if details is not None:
        details = expand_home(details)
        if (
            details.suffix.lower() not in (".csv", ".npz", ".mat")
            or details.resolve() == out.resolve()
        ):
            raise InputError("--details must be a .csv, .npz or .mat file other than --out.")
        check_writable(details)
    if model is None and matrix is None:
        raise InputError("Give --matrix FILE, --model with a trained model, or --operator.")
    if model is not None and (prior or basis):
        raise InputError("--prior and --basis go with --matrix alone: a model has its own prior.")
    target = usable_device(device)
    y, name = read_described(measurements)
    if model is not None:
        method = _from_model(model, matrix, noise_variance, target, y.size)
    else:
        method = _from_matrix(str(matrix), prior or "auto", basis, noise_variance, target, y.size)
    sides = method.shapes.output_shape
    if len(sides) == 1 or y.shape[-len(sides) :] != sides:
        y = orient(y, method.shapes.rows, layout, name)
        y = y.reshape(*y.shape[:-1], *sides)

    everything = details is not None and details.suffix.lower() != ".csv"
    estimate_bytes = y.nbytes // method.shapes.rows * method.shapes.columns
    for path in filter(None, (out, details)):
        check_fits(path, estimate_bytes)
    results = _recover_in_chunks(method, y, target, everything)
    with atomic_write(out) as temporary:  # Both files or neither: one would block the next try.
        write_array(temporary, results["estimate"])
        if details is not None:
            _write_details(details, results, method.undetermined)
    _report(results, out, method.undetermined, as_json)


def _from_model(
    model: str,
    matrix: str | None,
    noise_variance: float | None,
    device: "torch.device",
    entries: int,
) -> Method:
    from unrolled_vamp.cli.problem import load_network
    from unrolled_vamp.deploy.compilation import compiled_if_repaid
    from unrolled_vamp.evaluation.assessment import assess
    from unrolled_vamp.io.arrays import read_matrix

    network = load_network(model, finds_noise=noise_variance is None)
    if matrix is None and network.operator is None:
        raise InputError(f"The model {model} has no matrix of its own. Give it one with --matrix.")
    operator = network.operator_for(None if matrix is None else read_matrix(matrix)).to(device)
    if network.operator is None and not network.recipe:  # A prior's start is worked out once.
        network = network.for_operator(operator)
    if network.solves and noise_variance is None and network.noise_variance is None:
        raise InputError(f"The model {model} needs --noise-variance.")
    network.to(device)
    run = compiled_if_repaid(assess, entries / operator.rows * operator.columns * network.depth)
    return Method(lambda y: run(network, y, operator, noise_variance), operator, [])


def _from_matrix(
    matrix: str,
    prior: str,
    basis: str | None,
    noise_variance: float | None,
    device: "torch.device",
    entries: int,
) -> Method:
    from unrolled_vamp.evaluation.result import describe_undetermined
    from unrolled_vamp.io.arrays import read_matrix
    from unrolled_vamp.tasks.sparse.reconstruction import Reconstructor

    atoms = read_matrix(basis) if basis and Path(basis).suffix else basis
    reconstructor = Reconstructor(read_matrix(matrix), prior=prior, basis=atoms, device=device)
    reconstructor.expect(entries // reconstructor.shapes.rows)
    undetermined = reconstructor.design.undetermined
    if undetermined.any():
        warn(describe_undetermined(undetermined, first=1))
    columns = undetermined.nonzero().squeeze(1).tolist()
    return Method(lambda y: reconstructor(y, noise_variance), reconstructor.shapes, columns)


def _recover_in_chunks(
    method: Method, y: "np.ndarray", device: "torch.device", everything: bool
) -> dict[str, "np.ndarray"]:
    """The results by name, with y's batch shape. Only one chunk's other results are ever held."""
    import numpy as np

    from unrolled_vamp.core.tensors import as_tensor
    from unrolled_vamp.tasks.sparse.reconstruction import chunk_size

    shapes = method.shapes
    batch = y.shape[: -len(shapes.output_shape)]
    rows = y.reshape(-1, *shapes.output_shape)
    size = chunk_size(max(shapes.rows, shapes.columns), device)
    results: dict[str, np.ndarray] = {}
    starts, console = range(0, len(rows), size), Console(stderr=True)
    for start in track(starts, "Reconstructing", console=console, disable=len(starts) < 2):
        result = method.recover(as_tensor(rows[start : start + size]).to(device))
        names = [field.name for field in dataclasses.fields(result) if field.name != "undetermined"]
        for name in names:
            if everything or name in ("estimate", *_PER_SIGNAL):
                values = getattr(result, name).numpy(force=True)
                if name not in results:
                    results[name] = np.empty((len(rows), *values.shape[1:]), values.dtype)
                results[name][start : start + size] = values
    return {name: values.reshape((*batch, *values.shape[1:])) for name, values in results.items()}


def _write_details(path: Path, results: dict[str, Any], undetermined: list[int]) -> None:
    import numpy as np

    from unrolled_vamp.evaluation.verdict import Verdict
    from unrolled_vamp.io.arrays import write_arrays

    reliable = results["verdict"] == Verdict.RELIABLE
    if path.suffix.lower() != ".csv":
        mask = np.isin(np.arange(results["estimate"].shape[-1]), undetermined)
        write_arrays(path, results | {"reliable": reliable, "undetermined": mask})
        return
    columns = {"signal": range(1, reliable.size + 1), "reliable": np.ravel(reliable)}
    columns |= {name: results[name].ravel() for name in _PER_SIGNAL if name in results}
    columns["reason"] = [Verdict(code).reason for code in columns.pop("verdict")]
    with (
        atomic_write(path) as temporary,
        temporary.open("w", encoding="utf-8", newline="") as stream,
    ):
        csv.writer(stream).writerows([columns, *zip(*columns.values(), strict=True)])


def _report(results: dict[str, Any], out: Path, undetermined: list[int], as_json: bool) -> None:
    import torch

    from unrolled_vamp.evaluation.verdict import Verdict, summarize

    verdicts = torch.from_numpy(results["verdict"]).flatten()
    predicted_db = 10 * torch.from_numpy(results["predicted_nmse"]).flatten().log10()
    if not as_json:
        shape = "×".join(map(str, results["estimate"].shape))
        print(f"Wrote {out}: {shape}, one signal a row.")
        print(f"Predicted NMSE: median {predicted_db.median():.1f} dB.")
        print(summarize(verdicts, first=1))
        return
    print_json(
        {
            "out": str(out),
            "signals": len(verdicts),
            "unreliable": int(verdicts.count_nonzero()),
            "verdicts": [Verdict(code).name.lower() for code in verdicts.tolist()],
            "predicted_nmse_db": predicted_db.tolist(),
            "undetermined": undetermined,
        }
    )
