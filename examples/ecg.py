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
    result = uvamp.assess(net, y)
    with torch.no_grad():
        errors = [nmse_db(estimate, x) for estimate in net.estimates(y)]
        predicted = uvamp.state_evolution(net, x).nmse_db
    reach = 1.96 * result.variance.sqrt()
    covered = ((result.estimate - x).abs() <= reach).float().mean()
    print(f"NMSE {errors[-1]:.1f} dB, predicted {predicted[-1]:.1f} dB; {covered:.0%} in the band")

    figure = Figure(figsize=(11, 3.8), layout="constrained")
    panels = figure.subplot_mosaic("sl;el", width_ratios=(5, 2), height_ratios=(3, 2))
    truth, estimate, band = (each[:3].flatten() for each in (x, result.estimate, reach))
    seconds = np.arange(len(truth)) / RATE
    panels["s"].plot(seconds, truth, color="0.7", linewidth=2.5, label="recording")
    panels["s"].plot(seconds, estimate, linewidth=0.9, label="from a quarter as many measurements")
    panels["s"].set(ylabel="mV", xticklabels=[])
    panels["e"].fill_between(seconds, -band, band, alpha=0.3, label="predicted 95% band")
    panels["e"].plot(seconds, truth - estimate, color="0.2", linewidth=0.6, label="error")
    panels["e"].set(xlabel="seconds", ylabel="mV")
    layers = range(1, net.depth + 1)
    panels["l"].plot(layers, predicted, "k-", label="state evolution")
    panels["l"].plot(layers, errors, "o", label="measured")
    panels["l"].set(xlabel="layer", ylabel="NMSE (dB)", xticks=layers[1::2])
    for name, axes in panels.items():
        axes.margins(y=0.05 if name == "l" else 0.25)
        axes.legend(loc="upper right", ncols=1 if name == "l" else 2, frameon=False)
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
