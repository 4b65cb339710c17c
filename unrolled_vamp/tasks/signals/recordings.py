"""Long recordings, and the windows that they are measured in."""

import os

import numpy as np
import scipy.datasets
import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_count, check_finite
from unrolled_vamp.core.entries import masked_as_nan
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import TensorLike, as_tensor, seeded
from unrolled_vamp.io.arrays import read_array

# The windows that train a prior hold at most this many entries together, which bounds the memory.
_TRAINING_ENTRIES = 2**22


def read_ecg(file: str | os.PathLike[str] | None = None) -> np.ndarray:
    """One lead of an electrocardiogram from a file, or else the five minutes that SciPy serves.

    SciPy's are record 208 of the MIT-BIH Arrhythmia Database (Moody and Mark 2001, on PhysioNet),
    in mV at 360 Hz. It downloads them on first use.
    """
    if file is None:
        try:
            return scipy.datasets.electrocardiogram()
        except (ImportError, OSError) as error:
            raise InputError(
                "SciPy could not fetch its electrocardiogram, which takes `pip install pooch` and "
                f"the internet ({type(error).__name__}). Or name a file with a recording in mV."
            ) from error
    recording = check_finite(str(file), read_array(file)).numpy().squeeze()
    if recording.ndim != 1:
        raise InputError(f"{file} has shape {recording.shape}. Give one lead: one row or column.")
    return recording


def windows(recording: np.ndarray, length: int, hop: int) -> np.ndarray:
    """The stretches of ``length`` samples that start every ``hop`` samples, shaped (count, length).

    >>> windows(np.arange(6), length=4, hop=2).tolist()
    [[0, 1, 2, 3], [2, 3, 4, 5]]
    """
    if len(recording) < check_count("length", length):
        raise InputError(f"{len(recording)} samples are too few for a window of {length}.")
    views = np.lib.stride_tricks.sliding_window_view(recording, length)
    return views[:: check_count("hop", hop)].copy()


def as_samples(recording: TensorLike) -> Tensor:
    """A recording as a tensor, in which NaN marks a missing sample."""
    x = as_tensor(masked_as_nan(recording), "The recording").detach()
    if x.numel() == 0 or x.ndim == 0 or x.isinf().any():
        raise InputError("A recording must hold samples, which are finite, or NaN where missing.")
    return x


def training_windows(recording: TensorLike, window: int) -> tuple[Tensor, int]:
    """Windows without gaps, in the order of time, and how many rows apart they may overlap.

    They start at random, since a regular hop could keep step with a cycle of the signal.

    >>> cut, reach = training_windows([0, 1, 2, 3, float("nan"), 5, 6, 7, 8, 9, 10, 11], window=2)
    >>> cut[:, 0].tolist(), reach
    ([0.0, 1.0, 2.0, 5.0, 6.0, 7.0, 8.0, 9.0, 10.0], 1)
    """
    x, window = as_samples(recording).cpu(), check_count("window", window, low=2)
    samples = x.shape[-1]
    if x.ndim > 2:
        raise InputError(f"A recording is (samples,) or (channels, samples), not {tuple(x.shape)}.")
    gaps = torch.nn.functional.pad(x.isnan().reshape(-1, samples).any(0).cumsum(0), (1, 0))
    starts = (gaps[window:] == gaps[:-window]).nonzero().squeeze(1)
    if len(starts) < 2 * window:
        raise InputError(
            f"Training needs about three windows' length without gaps, but of the {samples:,} "
            f"samples only {len(starts):,} begin a window of {window} that has none. Give a "
            "shorter window" + (", or time along the last axis." if len(x) > samples else ".")
        )
    count = max(64, _TRAINING_ENTRIES * samples // (x.numel() * window))
    chosen = torch.randperm(len(starts), generator=seeded(0, "windows"))[:count]
    starts = starts[chosen.sort().values]
    reach = (torch.searchsorted(starts, starts + window) - torch.arange(len(starts))).max() - 1
    return x.unfold(-1, window, 1).movedim(-2, 0)[starts], int(reach)
