"""`reconstruct` on simulated photographs, beside the network under a plain blur and white noise.

UNROLLED_VAMP_DATA=DIR OMP_NUM_THREADS=1 python benchmarks/photographs.py

DIR holds photos/validation, the grey pictures of CID22. Each is shrunk to 192×192, and its middle
is blurred by a disc or a hooked path, in turn.
"""

import contextlib
import io
import os
import tempfile
from pathlib import Path

import numpy as np
import scipy.signal
import torch
from PIL import Image

import unrolled_vamp as uvamp
from unrolled_vamp.cli.app import app
from unrolled_vamp.tasks.imaging.operators.exposure import to_light, to_srgb

PICTURES = sorted(Path(os.environ.get("UNROLLED_VAMP_DATA", "."), "photos/validation").iterdir())
DISC, HOOK = np.hypot(*np.mgrid[-4:5, -4:5]) < 3.3, np.zeros((9, 9))
HOOK[4, :7], HOOK[1:4, 6] = np.linspace(1, 2, 7), 1
# Whether the light is blurred, the exposure, and the file's name.
KINDS = {
    "sRGB": (True, 1.0, "y.png"),
    "sRGB, overexposed": (True, 1.3, "y.png"),
    "sRGB, JPEG of quality 75": (True, 1.0, "y.jpg"),
    "values blurred as stored": (False, 1.0, "y.png"),
}


def psnr(estimate, x):
    return -10 * np.log10(np.mean((np.asarray(estimate).clip(0, 1) - x) ** 2))


def scores(net, scene, kernel, is_srgb, name, rng):
    """The PSNR of the photograph, the plain model and the command, and the command's prediction."""
    light = to_light(torch.tensor(scene)).numpy() if is_srgb else scene
    y = scipy.signal.convolve(light, kernel, "valid")
    y = to_srgb(torch.tensor(y)).numpy() if is_srgb else y
    y = y + 0.004 * rng.normal(size=y.shape)
    Image.fromarray((255 * y.clip(0, 1)).round().astype(np.uint8)).save(name, quality=75)
    np.save("k.npy", kernel)
    line = f"reconstruct {name} --operator blur --kernel k.npy --out x.npy --error-map v.npy"
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        app(line.split(), standalone_mode=False)
    y, x = uvamp.read_picture(name), scene[4:-4, 4:-4].clip(0, 1)
    blur = uvamp.Blur(kernel, y.shape)
    estimates = y, blur.crop(net(y, blur)), np.load("x.npy")
    return [*(psnr(each, x) for each in estimates), -10 * np.log10(np.load("v.npy").mean())]


if __name__ == "__main__":
    net, rng = uvamp.load("image"), np.random.default_rng(0)
    scenes = [np.asarray(Image.open(path).resize((192, 192))) / 255 for path in PICTURES[-8:]]
    print("| file | photograph | plain model | command | predicted |\n" + "| --- " * 5 + "|")
    for kind, (is_srgb, exposure, name) in KINDS.items():
        rows = []
        for scene, kernel in zip(scenes, 4 * [DISC / DISC.sum(), HOOK / HOOK.sum()], strict=True):
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                scene = exposure * scene[56:136, 56:136]
                rows.append(scores(net, scene, kernel, is_srgb, name, rng))
        print(f"| {kind} | {' | '.join(f'{cell:.1f}' for cell in np.mean(rows, 0))} |", flush=True)
