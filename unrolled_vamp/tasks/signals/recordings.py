"""Long recordings, and the windows that they are measured in."""

import os

import numpy as np
import scipy.datasets

from unrolled_vamp.core.checks import check_count, check_finite
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.arrays import read_array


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
