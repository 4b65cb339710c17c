"""Recordings at the command line: reading them, and filling their gaps."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from unrolled_vamp.cli.console import print_reconstruction
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.runner import Runner
from unrolled_vamp.core.tensors import as_tensor
from unrolled_vamp.io.arrays import (
    check_writable,
    read_array,
    read_described,
    split_spec,
    write_array,
)
from unrolled_vamp.io.arrays.variables import describe_shape
from unrolled_vamp.io.arrays.wav import write_wav
from unrolled_vamp.io.atomic import atomic_write, check_unused
from unrolled_vamp.io.checkpoint import load
from unrolled_vamp.io.layout import Layout
from unrolled_vamp.tasks.signals.filling import fill
from unrolled_vamp.tasks.signals.learned import LearnedPrior

# A table looks like a recording if it has at most so many columns, so many times as many rows, and
# at least this correlation between each row and the next.
_MOST_CHANNELS, _LEAST_RATIO, _LEAST_CORRELATION = 32, 200, 0.5


def _is_sound(spec: str | Path) -> bool:
    return Path(spec).suffix.lower() == ".wav"


def _has_time_first(array: np.ndarray, layout: str | None) -> bool:
    """Whether each channel is a column. Unless ``layout`` says, time is the longer axis."""
    return array.ndim == 2 and (layout == Layout.columns if layout else len(array) > array.shape[1])


def read_recording(spec: str, layout: str | None) -> np.ndarray:
    """A file's recording, shaped (samples,) or (channels, samples), with NaN in its gaps."""
    array, _ = read_described(spec, gaps=True)
    array = (array.T if _has_time_first(array, layout) else array).squeeze()
    count, samples = np.atleast_2d(array).shape[-2:]
    print(
        f"Note: read {samples:,} samples of {count:,} channel{'s' * (count > 1)}.", file=sys.stderr
    )
    return array


def refuse_a_recording(spec: str, x: np.ndarray) -> None:
    """Refuse a sound file, or a table of a few slowly changing columns, as example signals."""
    is_long = x.ndim == 2 and x.shape[1] <= min(_MOST_CHANNELS, len(x) / _LEAST_RATIO)
    # Independent rows differ from the next by twice their variance, and correlated ones by less.
    if _is_sound(spec) or (
        is_long
        and np.nanvar(np.diff(x, axis=0), 0).sum()
        < 2 * (1 - _LEAST_CORRELATION) * np.nanvar(x, 0).sum()
    ):
        raise InputError(
            f"{spec} has shape {describe_shape(x.shape)} and looks like a recording. Give --window "
            "with the number of samples to model together, such as --window 256. If each row is "
            "an example signal, give --layout rows."
        )


def holds_a_prior(model: str) -> bool:
    """Whether a checkpoint holds a learned prior, and not a whole network."""
    return isinstance(load(model), LearnedPrior)


def fill_recording(given: Mapping[str, Any], runner: Runner) -> None:
    """Fill a file's gaps and remove its noise. The results are laid out as that file is."""
    source, errors = given["measurements"], given["error_map"]
    keeps_sound = _is_sound(given["out"]) and _is_sound(source)
    out = (check_unused if keeps_sound else check_writable)(given["out"])
    if errors is not None and (errors := check_writable(errors)).resolve() == out.resolve():
        raise InputError("--error-map must be a file other than --out.")
    array, _ = read_described(source, gaps=True)
    prior: Any = load(given["model"], given["device"])
    # An array that ends in the prior's own shape holds whole signals, however many they are.
    layout = given["layout"] or (
        Layout.rows if array.shape[-len(prior.shape) :] == prior.shape else None
    )
    is_turned = _has_time_first(array, layout)
    y = as_tensor(array.T if is_turned else array).to(given["device"])
    weights = given["weights"] and read_array(given["weights"])
    weights = weights.T if is_turned and weights is not None else weights
    result = fill(y, prior, given["noise_variance"], weights, runner)
    runner.finish()
    estimate, variance = (
        (each.T if is_turned else each).numpy(force=True)
        for each in (result.estimate, result.variance)
    )
    with atomic_write(out) as temporary:  # Both files or neither: one would block the next try.
        if keeps_sound:
            write_wav(temporary, estimate, like=split_spec(source)[0])
        else:
            write_array(temporary, estimate)
        if errors is not None:
            write_array(errors, variance)
    predicted_db = 10 * result.predicted_nmse.flatten().log10()
    noise, missing = float(result.noise_variance.median()), int(result.missing.sum())
    # Where the channels were scaled, the noise that was found is in those scaled units.
    scales = prior.scales if prior.scales and given["noise_variance"] is None else [1]
    noises = [noise * scale**2 for scale in scales]
    outliers = int(result.set_aside.sum())
    print_reconstruction(
        [
            f"Wrote {out}: {describe_shape(estimate.shape)}, with {missing:,} samples filled in."
            + f" {outliers:,} outliers were set aside." * (outliers > 0),
            f"Noise variance: {', '.join(f'{each:.3g}' for each in noises)}. "
            f"Predicted NMSE: {predicted_db.median():.1f} dB.",
        ],
        {
            "out": str(out),
            "filled": missing,
            "set_aside": outliers,
            "noise_variance": noises if len(noises) > 1 else noise,
            "predicted_nmse_db": predicted_db.tolist(),
        },
        result.verdict.flatten(),
        given["as_json"],
    )
