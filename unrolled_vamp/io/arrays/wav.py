"""Sound files, through SciPy."""

import warnings
from pathlib import Path

import numpy as np
import scipy.io.wavfile

from unrolled_vamp.io.atomic import atomic_write


def _read(path: Path) -> tuple[int, np.ndarray]:
    with warnings.catch_warnings():  # Recorders add notes of their own, which SciPy skips.
        warnings.filterwarnings("ignore", "Chunk .* not understood")
        return scipy.io.wavfile.read(path)


def read_wav(path: Path) -> np.ndarray:
    """The samples, shaped (samples,) or (samples, channels). Full scale is 1 at any bit depth."""
    _, samples = _read(path)
    if samples.dtype.kind == "f":
        return samples
    # SciPy puts 24 bits at the top of 32. Only samples of 8 bits are unsigned.
    full_scale = 2 ** (8 * samples.itemsize - 1)
    return samples.astype(np.float32) / full_scale - (samples.dtype.kind == "u")


def write_wav(path: Path, samples: np.ndarray, like: Path) -> None:
    """Write samples as 32-bit floats, at the rate of the sound file ``like``."""
    with atomic_write(path) as temporary:
        scipy.io.wavfile.write(temporary, _read(like)[0], samples.astype(np.float32))
