"""Recover an electrocardiogram from a quarter as many measurements, with the shipped `ecg` model.

The default recording is record 208 of the MIT-BIH Arrhythmia Database (Moody and Mark 2001, on
PhysioNet), which SciPy downloads. Only its last fifth is used: the model has not seen it.
"""

import argparse

import numpy as np
import torch
from matplotlib.figure import Figure

import unrolled_vamp as uvamp
from unrolled_vamp.evaluation.measured import nmse_db
from unrolled_vamp.io.atomic import atomic_write
from unrolled_vamp.tasks.signals.recordings import read_ecg, windows

RATE = 360  # Hz


def synthetic_beats() -> np.ndarray:
    """Twenty seconds of P, R and T waves, for a run without a recording."""
    phase = np.arange(20 * RATE) / RATE % 0.7
    waves = [(0.1, 0.1, 0.02), (1.5, 0.25, 0.012), (0.3, 0.5, 0.04)]  # height, time, width
    return sum(h * np.exp(-(((phase - t) / w) ** 2) / 2) for h, t, w in waves) - 0.3


def main(recording: np.ndarray, plot: str) -> None:
    net = uvamp.load("ecg")
    x = torch.tensor(windows(recording[len(recording) * 4 // 5 :], 256, hop=256)).float()
    y = uvamp.GaussianNoise(net.noise_variance).sample(net.operator(x), torch.manual_seed(0))
    with torch.no_grad():
        linear, *_, final = net.estimates(y)  # The first layer is the best linear estimator.

    figure = Figure(figsize=(8, 3.6), layout="constrained")
    panels = figure.subplots(2, sharex=True, sharey=True)
    for axes, name, estimate in zip(panels, ("linear", "network"), (linear, final), strict=True):
        print(f"{name:8} {nmse_db(estimate, x):6.1f} dB")
        truth, shown = x[:3].flatten(), estimate[:3].flatten()
        seconds = np.arange(len(truth)) / RATE
        axes.plot(seconds, truth, color="0.7", linewidth=2.5, label="recording")
        axes.plot(seconds, shown, linewidth=0.9, label=name)
        axes.set_ylabel("mV")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    axes.set_xlabel("seconds")
    with atomic_write(plot) as temporary:
        figure.savefig(temporary, format="png")
    print(f"Wrote {plot}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", nargs="?", help="a file with one lead, in mV at 360 Hz")
    parser.add_argument("--quick", action="store_true", help="use synthetic beats: no download")
    parser.add_argument("--plot", default="ecg.png", help="the PNG file to write")
    arguments = parser.parse_args()
    synthetic = arguments.quick and not arguments.recording
    try:
        main(synthetic_beats() if synthetic else read_ecg(arguments.recording), arguments.plot)
    except (uvamp.InputError, OSError) as error:
        raise SystemExit(f"Error: {error}") from None
