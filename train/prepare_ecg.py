"""Cut an electrocardiogram into the windows that the `ecg` recipe trains on, and into test windows.

The default is record 208 of the MIT-BIH Arrhythmia Database (Moody and Mark 2001, on PhysioNet),
which SciPy downloads. The first four fifths are for training and the rest for testing.
"""

import argparse
from pathlib import Path

import numpy as np

from unrolled_vamp import InputError
from unrolled_vamp.io.arrays import check_writable, write_array
from unrolled_vamp.tasks.signals.recordings import read_ecg, windows

LENGTH, FOLDER = 256, Path("runs", "ecg")


def prepare(file: str | None) -> None:
    """Write train.npy and test.npy."""
    recording = read_ecg(file).astype(np.float32)
    cut = round(0.8 * len(recording) / 360) * 360  # on a whole second
    parts = {
        FOLDER / "train.npy": windows(recording[:cut], LENGTH, hop=5),
        FOLDER / "test.npy": windows(recording[cut:], LENGTH, hop=128),
    }
    FOLDER.mkdir(parents=True, exist_ok=True)
    for path in parts:
        check_writable(path)
    for path, signals in parts.items():
        write_array(path, signals)
        print(f"Wrote {len(signals)} windows to {path}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", nargs="?", help="a file with one lead, in mV at 360 Hz")
    try:
        prepare(parser.parse_args().recording)
    except (InputError, OSError) as error:
        raise SystemExit(f"Error: {error}") from None
