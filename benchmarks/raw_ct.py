"""CT scans from their raw files, by the `reconstruct` command with no option but the file.

UNROLLED_VAMP_DATA=DIR OMP_NUM_THREADS=1 python benchmarks/raw_ct.py [PART ...]

DIR holds tooth.npz and, in ct/, neutron.npz, low-counts.npz and fan.npz: see docs/benchmarks.md.
The parts are `neutron`, `tooth`, `reference`, which is a simulation, and `pictures`, which writes
scan-ct-raw.jpg. All need scikit-image.
"""

import argparse
import contextlib
import io
import os
import tempfile
from pathlib import Path

import numpy as np
import scipy.ndimage
from matplotlib.figure import Figure
from skimage.data import shepp_logan_phantom
from skimage.transform import iradon, radon

from unrolled_vamp.cli.app import app

DATA = Path(os.environ.get("UNROLLED_VAMP_DATA", "."))
HEADER = "| views | PSNR | predicted | smoothed | back-projection |\n" + "| --- " * 5 + "|"


def reconstruct(**arrays):
    """The picture and its error map."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        scan, x, variance = (str(Path(folder, name)) for name in ("scan.npz", "x.npy", "v.npy"))
        np.savez(scan, **arrays)
        options = ["--operator", "ct", "--out", x, "--error-map", variance]
        app(["reconstruct", scan, *options], standalone_mode=False)
        return np.load(x), np.load(variance)


def psnr(squared_errors, reference):
    """The figure inside the circle that every view sees."""
    offsets = np.arange(len(reference)) - len(reference) // 2
    inside = np.hypot(offsets, offsets[:, None]) <= len(reference) // 2 - 1
    return f"{10 * np.log10(reference.max() ** 2 / squared_errors[inside].mean()):.2f}"


def smoothed(x):
    """x, blurred about as much as back-projection's linear interpolation blurs it."""
    return scipy.ndimage.convolve(x, np.outer([1, 10, 1], [1, 10, 1]) / 144)


def print_row(name, reference, plain, x, variance):
    errors = (
        (x - reference) ** 2,
        variance,
        (smoothed(x) - reference) ** 2,
        (plain - reference) ** 2,
    )
    print(f"| {name} | {' | '.join(psnr(each, reference) for each in errors)} |", flush=True)


def neutron():
    """The first 501 detectors, binned by 3. Two are faulty, and the first 30 see only air."""
    scan = np.load(DATA / "ct/neutron.npz")
    counts, angles = scan["counts"][:, :501].astype(float), scan["angles"]
    mended = counts.copy()
    mended[:, [314, 346]] = (counts[:, [313, 345]] + counts[:, [315, 347]]) / 2

    def binned(values):
        return values.reshape(len(values), -1, 3).mean(2)

    def back_projection(values, views):
        integrals = binned(-np.log(values.clip(1) / counts[:, :30].mean()))
        centred = scipy.ndimage.shift(integrals, (0, 83 - (245 - 1) / 3), mode="nearest")
        return iradon(centred[views].T, angles[views])

    reference = back_projection(mended, np.s_[:-1])
    print(HEADER)
    for name, views in {"23": np.s_[:229:10], "39 over 120°": np.s_[:153:4]}.items():
        found = reconstruct(counts=binned(counts)[views], angles=angles[views])
        print_row(name, reference, back_projection(counts, views), *found)


def tooth():
    scan = np.load(DATA / "tooth.npz")
    print(HEADER)
    for step in (4, 8):
        y, angles = scan["sinogram"][::step], scan["angles"][::step]
        found = reconstruct(sinogram=y, angles=angles)
        print_row(len(y), scan["reference"], iradon(y.T, angles), *found)


def reference():
    """A phantom with five times finer pixels than the scan's, so that the truth is known."""
    fine, angles = np.pad(shepp_logan_phantom(), (37, 38)), np.arange(0, 180, 2.0)
    random = np.random.default_rng(0)
    truth = fine.reshape(95, 5, 95, 5).mean((1, 3))
    y = radon(fine, angles).T.reshape(-1, 95, 5).mean(2) / 5
    y += y.max() * (random.normal(0, 0.004, y.shape) + random.normal(0, 0.002, 95))
    x = reconstruct(sinogram=y[::3], angles=angles[::3])[0]
    print("| against | PSNR | smoothed |\n| --- | --- | --- |")
    for name, other in {"the truth": truth, "back-projection": iradon(y.T, angles)}.items():
        print(f"| {name} | {' | '.join(psnr((z - other) ** 2, other) for z in (x, smoothed(x)))} |")


def pictures():
    thorax, disc = (dict(np.load(DATA / f"ct/{name}.npz")) for name in ("low-counts", "fan"))
    integrals = np.log(thorax["white"] / (thorax["counts"] + 0.5))
    # The disc's detector is binned by 2, which doubles the width of a pixel.
    disc["sinogram"] = disc["sinogram"].reshape(len(disc["angles"]), -1, 2).mean(2)
    disc["source_distance"] = disc["source_distance"] / 2
    panels = {
        "5 counts a ray: back-projected": iradon(integrals.T, thorax["angles"], filter_name="hann"),
        "recovered": reconstruct(**thorax)[0],
        "a fan over 90°: recovered": reconstruct(**disc)[0],
    }
    whites = [panels["recovered"].max()] * 2 + [None]
    figure = Figure(figsize=(9, 3.3), layout="constrained")
    for axes, (title, x), white in zip(figure.subplots(1, 3), panels.items(), whites, strict=True):
        axes.imshow(x, "gray", vmin=0, vmax=white)
        axes.set_title(title, fontsize=10)
        axes.set_axis_off()
    figure.savefig("scan-ct-raw.jpg")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (neutron, tooth, reference, pictures)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for name in parser.parse_args().parts:
        parts[name]()
