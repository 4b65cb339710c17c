"""A single-pixel camera: one photodiode, and a mirror array that shows it ±1 patterns.

The picture is scikit-image's (pip install scikit-image).
"""

import sys

import torch
from skimage import data

import unrolled_vamp as uvamp
from unrolled_vamp.cli.picture_plots import side_by_side

SIZE, NOISE = 32 if "--quick" in sys.argv else 256, 1e-5

x = torch.nn.functional.adaptive_avg_pool2d(torch.tensor(data.camera())[None] / 255, SIZE)[0]
camera = uvamp.ScrambledHadamard(x.shape, ratio=0.1)
y = camera(x) + NOISE**0.5 * torch.randn(camera.rows, generator=torch.Generator().manual_seed(0))

untrained = uvamp.VAMP(camera, uvamp.WaveletShrinkage(), NOISE, depth=20, measure_variance=True)
estimates = {"wavelets": untrained(y), "image network": uvamp.load("image")(y, camera)}
side_by_side(x, estimates).savefig("single-pixel-camera.png")
print(f"{camera.columns} pixels from {camera.rows} readings: see single-pixel-camera.png")
