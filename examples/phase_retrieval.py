"""A picture from four coded diffraction patterns: the magnitudes of its masked Fourier transforms.

The picture is scikit-image's (pip install scikit-image).
"""

import sys

import torch
from skimage import data

import unrolled_vamp as uvamp
from unrolled_vamp.cli.picture_plots import side_by_side

SIZE, NOISE = 32 if "--quick" in sys.argv else 256, 0.02

x = torch.nn.functional.adaptive_avg_pool2d(torch.tensor(data.camera())[None] / 255, SIZE)[0]
phases = torch.rand(4, SIZE, SIZE, generator=torch.Generator().manual_seed(0))
masks = torch.exp(2j * torch.pi * phases)
optics = uvamp.MatrixFree(
    lambda pictures: torch.fft.fft2(masks * pictures[:, None], norm="ortho"),
    lambda fields: (masks.conj() * torch.fft.ifft2(fields, norm="ortho")).sum(1).real,
    x.shape,
)
sensor = uvamp.Magnitude(NOISE)
y = sensor.sample(optics(x), generator=1)

priors = {"no picture prior": uvamp.Gaussian(), "image denoiser": uvamp.load("image").denoiser}
estimates = {
    name: uvamp.VAMP(optics, prior, depth=12, likelihood=sensor)(y)
    for name, prior in priors.items()
}
side_by_side(x, estimates).savefig("phase-retrieval.png")
print("See phase-retrieval.png")
