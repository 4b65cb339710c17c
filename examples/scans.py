"""An MRI scan and a CT scan, each with its error map, by the `reconstruct` command.

    python examples/scans.py KSPACE SINOGRAM

SINOGRAM is a file that holds `sinogram` and `angles`, of which every fourth view is used. Without
files, small scans of scikit-image's phantom stand in (pip install scikit-image).
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import unrolled_vamp as uvamp
from unrolled_vamp.cli.app import app
from unrolled_vamp.io.arrays import read_array


def simulated() -> tuple[dict, dict]:
    from skimage import data, transform

    x, angles = transform.resize(data.shepp_logan_phantom(), (24, 24)), np.arange(0, 180, 15.0)
    mask = np.fft.fftshift(uvamp.patterns.cartesian_mask(x.shape, 0.5))
    kspace = uvamp.MultiCoil(np.ones((1, *x.shape)), mask)(x)
    return {"kspace": kspace}, {"sinogram": uvamp.Radon(x.shape, angles)(x), "angles": angles}


def reconstruct(operator: str, arrays: dict) -> tuple[np.ndarray, np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        scan, x, variance = (str(Path(folder, name)) for name in ("scan.npz", "x.npy", "v.npy"))
        np.savez(scan, **arrays)
        options = ["--operator", operator, "--out", x, "--error-map", variance]
        app(["reconstruct", scan, *options], standalone_mode=False)
        return np.load(x), np.load(variance)


def draw(title: str, given: np.ndarray, x: np.ndarray, variance: np.ndarray, plot: str) -> None:
    figure = Figure(figsize=(9, 2.8 * len(x) / len(x.T) + 0.3), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    x = abs(x) if np.iscomplexobj(x) else x
    peak = np.quantile(x, 0.999)
    left.imshow(
        given, "gray", vmin=0, vmax=np.quantile(given, 0.999), extent=(0, len(x.T), 0, len(x))
    )
    middle.imshow(x, "gray", vmin=0, vmax=peak)
    figure.colorbar(right.imshow(100 * variance**0.5 / peak, "magma", vmin=0), shrink=0.9)
    titles = (title, "recovered", "predicted error, % of white")
    for axes, text in zip((left, middle, right), titles, strict=True):
        axes.set_title(text, fontsize=10)
        axes.set_axis_off()
    figure.savefig(plot)
    print(f"Wrote {plot}")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("kspace", nargs="?", help="a file with k-space shaped (coils, H, W)")
parser.add_argument("sinogram", nargs="?", help="a file with `sinogram` and `angles`")
parser.add_argument("--quick", action="store_true", help="the same as giving no files")
arguments = parser.parse_args()
if arguments.kspace and not arguments.sinogram:
    parser.error("give both files, or neither")
if arguments.kspace:
    mri = {"kspace": read_array(arguments.kspace, ["kspace"])}
    ct = {name: read_array(f"{arguments.sinogram}:{name}")[::4] for name in ("sinogram", "angles")}
else:
    mri, ct = simulated()

coils = np.fft.ifft2(np.fft.ifftshift(mri["kspace"], (1, 2)))
zero_filled = np.fft.fftshift(np.linalg.norm(coils, axis=0))
draw("zero-filled", zero_filled, *reconstruct("mri", mri), "scan-mri.jpg")
draw(
    f"{len(ct['angles'])} views", np.asarray(ct["sinogram"]), *reconstruct("ct", ct), "scan-ct.jpg"
)
