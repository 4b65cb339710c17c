"""MRI from a quarter of the lines of k-space, on a phantom with a smooth phase.

The phantom is scikit-image's (pip install scikit-image).
"""

import sys

import torch
from skimage import data

import unrolled_vamp as uvamp
from unrolled_vamp.cli.picture_plots import side_by_side

SIZE, NOISE = 32 if "--quick" in sys.argv else 200, 1e-4

phantom = torch.tensor(data.shepp_logan_phantom(), dtype=torch.float32)
axis = torch.linspace(-1, 1, SIZE)
phase = axis[:, None] + axis**2
x = torch.polar(torch.nn.functional.adaptive_avg_pool2d(phantom[None], SIZE)[0], phase)

scanner = uvamp.MaskedFourier(uvamp.patterns.cartesian_mask(x.shape, ratio=0.25))
noise = torch.randn(x.shape, dtype=x.dtype, generator=torch.Generator().manual_seed(0))
y = scanner(x) + NOISE**0.5 * noise

estimate = uvamp.load("image")(y, scanner)
side_by_side(x, {"zero-filled": scanner.adjoint(y), "image network": estimate}).savefig("mri.png")
print("See mri.png")
