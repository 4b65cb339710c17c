"""Mean PSNR of a network for pictures under each kind of operator, and against plug-and-play HQS.

UNROLLED_VAMP_DATA=DIR python benchmarks/images.py [--device cuda] [--tables published others hqs]

DIR holds set11/ and ISTA-Net's block-matrix-10.mat and block-matrix-25.mat.
"""

import argparse
import functools
import os
from pathlib import Path

import torch

import unrolled_vamp as uvamp
from unrolled_vamp.io.arrays import read_array
from unrolled_vamp.io.pictures import list_pictures, read_picture
from unrolled_vamp.operators import patterns
from unrolled_vamp.operators.blockwise import Blockwise
from unrolled_vamp.operators.fourier import Convolution, MaskedFourier
from unrolled_vamp.operators.mask import Mask
from unrolled_vamp.operators.scrambled import ScrambledDCT

DATA = Path(os.environ.get("UNROLLED_VAMP_DATA", "."))


def blocks(percent, shape):
    return Blockwise(read_array(DATA / f"block-matrix-{percent}.mat"), 33, shape)


def fourier(shape):
    return MaskedFourier(patterns.variable_density_mask(shape, 0.24), real=True)


def hole(shape):
    mask = torch.ones(shape)
    mask[100:140, 100:140] = 0
    return Mask(mask)


# Name, operator and noise deviation. Rows with noise use the 256×256 pictures only.
PUBLISHED = [
    ("blocks, 10%", functools.partial(blocks, 10), 0),
    ("blocks, 25%", functools.partial(blocks, 25), 0),
    ("scrambled DCT, 10%", lambda s: ScrambledDCT(s, 0.1), 0),
    ("scrambled DCT, 25%", lambda s: ScrambledDCT(s, 0.25), 0),
    ("variable-density Fourier, 24%", fourier, 0.01),
    (
        "the same with a symmetric mask",
        lambda s: MaskedFourier(
            patterns.symmetric(patterns.variable_density_mask(s, 0.24)), real=True
        ),
        0.01,
    ),
    ("Gaussian blur, width 1.6", lambda s: Convolution(patterns.gaussian_kernel(1.6), s), 0.01),
    ("30% of the pixels", lambda s: Mask(patterns.random_mask(s, 0.3)), 0.01),
]
OTHERS = [
    ("scrambled DCT, 1%", lambda s: ScrambledDCT(s, 0.01), 0.001),
    ("scrambled DCT, 90%", lambda s: ScrambledDCT(s, 0.9), 0.1),
    ("Cartesian lines, 25%", lambda s: MaskedFourier(patterns.cartesian_mask(s, 0.25), True), 0.01),
    (
        "uniform Fourier and DC, 25%",
        lambda s: MaskedFourier(patterns.variable_density_mask(s, 0.25, 0, 0, 0), True),
        0.01,
    ),
    (
        "low frequencies, 5%",
        lambda s: MaskedFourier(patterns.variable_density_mask(s, 0.05, centre=1), True),
        0.01,
    ),
    ("motion blur, 15 pixels", lambda s: Convolution(patterns.motion_kernel(15, 30), s), 0.01),
    ("box blur, 9×9", lambda s: Convolution(torch.ones(9, 9) / 81, s), 0.002),
    ("Gaussian blur, width 5", lambda s: Convolution(patterns.gaussian_kernel(5), s), 0.1),
    ("3% of the pixels", lambda s: Mask(patterns.random_mask(s, 0.03)), 0.01),
    ("a 40×40 hole", hole, 0.01),
    ("all pixels", lambda s: Mask(torch.ones(s)), 0.1),
    ("2×2 averages", lambda s: Blockwise(torch.ones(1, 4) / 2, 2, s), 0.01),
]


def psnr(estimate, x):
    return -10 * (estimate.clamp(0, 1) - x).square().mean((-2, -1)).log10()


def problems(stacks, make, deviation):
    torch.manual_seed(0)
    for x in stacks[:1] if deviation else stacks:
        operator = make(x.shape[-2:]).to(x.device)
        y = operator(x)
        yield x, y + deviation * torch.randn(y.shape, dtype=y.dtype).to(y.device), operator


def quality(net, stacks, rows):
    print("| operator | noise | adjoint | network | least gain |\n| --- | --- | --- | --- | --- |")
    for name, make, deviation in rows:
        scores = [
            torch.stack([psnr(operator.adjoint(y), x), psnr(net(y, operator, deviation**2), x)])
            for x, y, operator in problems(stacks, make, deviation)
        ]
        before, after = torch.cat(scores, 1)
        gain = (after - before).min()
        print(f"| {name} | {deviation} | {before.mean():.2f} | {after.mean():.2f} | {gain:.1f} |")


def hqs(net, y, operator, noise, calls, first, last, weight):
    """Half-quadratic splitting with a falling noise level, as in DPIR (Zhang et al. 2021)."""
    measurement = net.measure(y, operator, noise)
    x = operator.adjoint(y)
    for level in torch.logspace(0, 1, calls, base=last / first) * first:
        message = uvamp.Message(x, torch.full_like(measurement.power, level**2), operator.groups)
        step = operator.solve(
            message, measurement.prepared, weight * measurement.noise_variance
        ).step
        x = net.denoiser.denoise(message._replace(value=x + step))
    return (
        x
        + operator.solve(
            message._replace(value=x), measurement.prepared, measurement.noise_variance
        ).step
    )


def against_hqs(net, stacks, rows):
    print("| operator | HQS, 8 calls | 24 calls | 48 calls | network | its calls to reach each |")
    print("| --- | --- | --- | --- | --- | --- |")
    calls = []
    hook = net.denoiser.head.register_forward_hook(lambda *_: calls.append(1))
    for name, make, deviation in rows:
        ((x, y, operator),) = problems(stacks[:1], make, deviation)
        # HQS gets the best of 18 schedules on these very pictures, which favours it.
        settings = [(a, b, w) for a in (0.2, 0.5, 1) for b in (0.01, 0.02, 0.04) for w in (0.25, 1)]
        finals = [
            max(psnr(hqs(net, y, operator, deviation**2, n, *s), x).mean() for s in settings)
            for n in (8, 24, 48)
        ]
        calls.clear()
        curve = [(len(calls), psnr(e, x).mean()) for e in net.estimates(y, operator, deviation**2)]
        needed = [next((str(n) for n, score in curve if score >= f), "never") for f in finals]
        scores = " | ".join(f"{score:.2f}" for score in (*finals, curve[-1][1]))
        print(f"| {name} | {scores} | {', '.join(needed)} |")
    hook.remove()


def parser(description):
    torch.backends.cudnn.allow_tf32 = False  # The same figures as on a CPU.
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--model", default="image")
    options.add_argument("--pictures", default=DATA / "set11")
    options.add_argument("--device", default="cpu")
    return options


def read_stacks(options):
    """The pictures, as one tensor for each size, smallest first."""
    paths = list_pictures(options.pictures)
    pictures = [torch.from_numpy(read_picture(path, grey=True)) for path in paths]
    return [
        torch.stack([picture for picture in pictures if picture.shape == shape]).to(options.device)
        for shape in sorted({picture.shape for picture in pictures})
    ]


if __name__ == "__main__":
    tables = {
        "published": (quality, PUBLISHED),
        "others": (quality, OTHERS),
        "hqs": (against_hqs, PUBLISHED),
    }
    arguments = parser(__doc__)
    arguments.add_argument("--tables", nargs="+", default=["published", "others"], choices=tables)
    options = arguments.parse_args()
    net, stacks = uvamp.load(options.model, options.device), read_stacks(options)
    for run, rows in map(tables.get, options.tables):
        run(net, stacks, rows)
        print()
