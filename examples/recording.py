"""Learn a prior from a recording of several channels, and fill three kinds of gap in its end.

The first four fifths of the recording train, and the samples after them are the test. Without a
file, the recording is two synthetic leads of an electrocardiogram.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure
from numpy.lib.stride_tricks import sliding_window_view

import unrolled_vamp as uvamp
from unrolled_vamp.io.arrays import read_array
from unrolled_vamp.io.atomic import atomic_write

RATE, TESTED, SHOWN = 360, 12_800, 900  # in Hz, and in samples


def synthetic_leads(samples: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    phase = np.cumsum(rng.uniform(0.8, 1.2, samples // 100).repeat(100)) / RATE % 0.7
    waves = np.exp(-(((phase - [[0.1], [0.25], [0.5]]) / [[0.02], [0.012], [0.04]]) ** 2) / 2)
    return [[20, 300, 60], [30, 150, -40]] @ waves + rng.normal(size=(2, samples))


def gaps(shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """Which samples are lost, in three ways."""
    rng, time = np.random.default_rng(0), np.arange(shape[1])
    bursts, last = np.zeros(shape, bool), np.zeros(shape, bool)
    for start in rng.choice(shape[1] - 20, shape[1] // 160, replace=False):
        bursts[:, start : start + 20] = True
    last[-1] = time // RATE % 4 == 1
    return {
        "half of the samples": rng.random(shape) < 0.5,
        "bursts of 20 in every channel": bursts,
        "the last channel, for a second at a time": last,
    }


def wiener(past: np.ndarray, y: np.ndarray, window: int) -> np.ndarray:
    """The baseline: the conditional mean under the sample covariance of the past's windows."""
    examples = (
        sliding_window_view(past, window, 1)[:, ::7].swapaxes(0, 1).reshape(-1, len(y) * window)
    )
    mean, covariance = examples.mean(0), np.cov(examples.T)
    taper = np.hanning(window + 2)[1:-1]
    total, weight = np.zeros(y.shape), np.zeros(y.shape[1])
    for start in [*range(0, y.shape[1] - window, window // 2), y.shape[1] - window]:
        part = y[:, start : start + window].ravel() - mean
        seen = ~np.isnan(part)
        estimate = mean + covariance[:, seen] @ np.linalg.solve(
            covariance[seen][:, seen], part[seen]
        )
        total[:, start : start + window] += taper * estimate.reshape(-1, window)
        weight[start : start + window] += taper
    return total / weight


def main(recording: np.ndarray, model: str | None, quick: bool, plot: str) -> None:
    past, x = np.split(recording, [recording.shape[1] * 4 // 5], axis=1)
    x, (window, steps) = x[:, :TESTED], (32, 5) if quick else (256, None)
    prior = (
        uvamp.load(model)
        if model
        else uvamp.learn_prior(recording=past, window=window, steps=steps)
    )
    figure = Figure(figsize=(11, 7), layout="constrained")
    panels, seconds = figure.subplots(3, sharex=True), np.arange(x.shape[1])[:SHOWN] / RATE
    for axes, (name, is_lost) in zip(panels, gaps(x.shape).items(), strict=True):
        y = np.where(is_lost, np.nan, x)
        result = uvamp.reconstruct(None, y, prior=prior)
        estimate, reach = result.estimate.numpy(), 1.96 * result.variance.sqrt().numpy()
        own, linear = (
            10 * np.log10(np.sum((each - x)[is_lost] ** 2) / np.sum(x[is_lost] ** 2))
            for each in (estimate, wiener(past, y, prior.shape[-1]))
        )
        covered = (abs(estimate - x) <= reach)[is_lost].mean()
        summary = f"Lost: {name}. {own:.1f} dB (Wiener {linear:.1f}), {covered:.0%} in the band"
        print(summary)
        truth, estimate, reach, seen = (each[-1, :SHOWN] for each in (x, estimate, reach, y))
        axes.fill_between(seconds, estimate - reach, estimate + reach, alpha=0.25, label="95% band")
        axes.plot(seconds, truth, color="0.6", linewidth=2, label="last channel")
        axes.plot(seconds, estimate, linewidth=1, label="estimate")
        axes.plot(seconds, seen, "k.", markersize=2, label="measured")
        axes.set_title(summary, loc="left", fontsize="medium")
    panels[-1].set_xlabel("seconds")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    with atomic_write(plot) as temporary:
        figure.savefig(temporary, format="png")
    print(f"Wrote {plot}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", nargs="?", help="a file with a channel in each row, at 360 Hz")
    parser.add_argument("--model", help="a prior that was trained on its first four fifths")
    parser.add_argument("--quick", action="store_true", help="use short windows and little data")
    parser.add_argument("--plot", default="recording.png", help="the PNG file to write")
    given = parser.parse_args()
    try:
        samples = 3000 if given.quick else 100_000
        data = read_array(given.recording) if given.recording else synthetic_leads(samples)
        main(np.atleast_2d(data), given.model, given.quick, given.plot)
    except (uvamp.InputError, OSError) as error:
        raise SystemExit(f"Error: {error}") from None
