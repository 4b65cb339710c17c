"""Undo the motion blur of a colour picture, without being told the noise level.

The picture is scikit-image's (pip install scikit-image).
"""

import sys

import torch
from skimage import data

import unrolled_vamp as uvamp
from unrolled_vamp.cli.picture_plots import side_by_side

SIZE = 32 if "--quick" in sys.argv else 256

x = torch.tensor(data.astronaut()).movedim(-1, 0) / 255
x = torch.nn.functional.adaptive_avg_pool2d(x, SIZE)
blur = uvamp.Convolution(uvamp.patterns.motion_kernel(length=15, angle=30), (SIZE, SIZE))
y = blur(x) + 0.01 * torch.randn(x.shape, generator=torch.Generator().manual_seed(0))

estimate = uvamp.load("image").colour(y, blur)
side_by_side(x, {"blurred": y, "image network": estimate}).savefig("deblurring.png")
print("See deblurring.png")
