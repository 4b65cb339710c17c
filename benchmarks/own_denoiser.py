"""The shipped network for pictures, with its own denoiser and with the published DnCNN.

UNROLLED_VAMP_DATA=DIR python benchmarks/own_denoiser.py

DIR holds set11/ and dncnn-25.safetensors (Zhang et al. 2017, from cszn/KAIR).
"""

import itertools

import torch
from images import DATA, psnr
from safetensors.torch import load_file
from torch import nn

import unrolled_vamp as uvamp


class DnCNN(nn.Module):
    """Seventeen convolutions that predict the noise."""

    def __init__(self):
        super().__init__()
        widths, layers = [1, *16 * [64], 1], []
        for inputs, outputs in itertools.pairwise(widths):
            layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU()]
        self.model = nn.Sequential(*layers[:-1])
        self.load_state_dict(load_file(DATA / "dncnn-25.safetensors"))

    def forward(self, r):
        return r - self.model(r[:, None])[:, 0]


def middle(path):
    picture = torch.as_tensor(uvamp.read_picture(path, grey=True))
    top, left = (side // 2 - 48 for side in picture.shape)
    return picture[top : top + 96, left : left + 96]


if __name__ == "__main__":
    torch.manual_seed(0)
    x, shipped = torch.stack([*map(middle, sorted(DATA.glob("set11/*")))]), uvamp.load("image")
    swapped = shipped.with_denoiser(uvamp.ModuleDenoiser(DnCNN(), deviation=25 / 255))
    operators = {
        "scrambled DCT": uvamp.ScrambledDCT((96, 96), 0.25),
        "motion blur": uvamp.Convolution(uvamp.patterns.motion_kernel(9, 30), (96, 96)),
    }
    for name, operator in operators.items():
        y = operator(x) + 0.01 * torch.randn(len(x), *operator.output_shape)
        with torch.no_grad():
            print(name, *(f"{psnr(net(y, operator), x).mean():.1f}" for net in (shipped, swapped)))
