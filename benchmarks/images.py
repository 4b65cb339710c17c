"""Mean PSNR of a network for pictures under each kind of operator, and against plug-and-play HQS.

UNROLLED_VAMP_DATA=DIR python benchmarks/images.py [--device cuda] [--tables published others hqs]

Beside the PSNR with the noise level told and untold, it scores the untold run's error map: the
median gap of the predicted PSNR, the pixels within 1.96 predicted deviations, and the share of the
error in the tenth of the pixels that is predicted worst.

DIR holds set11/ and ISTA-Net's block-matrix-10.mat and block-matrix-25.mat.
"""

import argparse
import functools
import itertools
import os
from pathlib import Path

import torch

import unrolled_vamp as uvamp
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.io.arrays import read_array
from unrolled_vamp.io.pictures import list_pictures, read_picture
from unrolled_vamp.operators.transforms import patterns
from unrolled_vamp.operators.transforms.blockwise import Blockwise
from unrolled_vamp.operators.transforms.fourier import Convolution, MaskedFourier
from unrolled_vamp.operators.transforms.mask import Mask
from unrolled_vamp.operators.transforms.scrambled import ScrambledDCT
from unrolled_vamp.tasks.imaging.rotated import Rotated

DATA = Path(os.environ.get("UNROLLED_VAMP_DATA", "."))


def blocks(percent, shape):
    return Blockwise(read_array(DATA / f"block-matrix-{percent}.mat"), 33, shape)


def fourier(shape):
    return MaskedFourier(patterns.variable_density_mask(shape, 0.24), real=True)


def hole(shape):
    mask = torch.ones(shape)
    mask[100:140, 100:140] = 0
    return Mask(mask)


def tomograph(shape, span=180):
    return uvamp.Radon(shape, torch.arange(45) * span / 45)


def uneven(operator):
    """The whitened operator under noise whose deviation falls tenfold along y's last axis."""
    gains = torch.logspace(-0.5, 0.5, operator.output_shape[-1])
    return uvamp.Diagonal(gains, operator.output_shape) @ operator


def lines(shape, every=1, share=1.0):
    """Regular lines and the central 8%, within this ``share`` of k-space."""
    line = torch.fft.fftfreq(shape[0])[:, None].expand(shape)
    is_regular = (line * shape[0]).round() % every == 0
    return (is_regular | (line.abs() < 0.04)) & (line >= 0.5 - share)


def plane(shape):
    return torch.complex(*torch.meshgrid(*(torch.linspace(-1, 1, n) for n in shape), indexing="ij"))


def four_coils(shape):
    maps = 1 / (plane(shape) - 1.5 * torch.tensor([1, 1j, -1, -1j])[:, None, None])
    return uvamp.MultiCoil(maps / maps.norm(dim=0), torch.fft.fftshift(lines(shape, 3, 0.75)))


def coarse_camera(shape):
    taps = torch.exp(-((torch.arange(12) - 5.5) / 2.4).square())
    return uvamp.Blur(taps.outer(taps) / taps.sum() ** 2, [n // 4 - 2 for n in shape], step=4)


# Name, operator and noise deviation. Only the published rows use the pictures of 512×512 too.
PUBLISHED = [
    ("blocks, 10%", functools.partial(blocks, 10), 0),
    ("blocks, 25%", functools.partial(blocks, 25), 0),
]
ONE_OF_EACH = [
    ("scrambled DCT, 25%", lambda s: ScrambledDCT(s, 0.25), 0),
    ("blocks, 25%", functools.partial(blocks, 25), 0.03),
    ("variable-density Fourier, 24%", fourier, 0.01),
    ("Gaussian blur, width 1.6", lambda s: Convolution(patterns.gaussian_kernel(1.6), s), 0.01),
    ("30% of the pixels", lambda s: Mask(patterns.random_mask(s, 0.3)), 0.01),
]
OTHERS = [
    *ONE_OF_EACH,
    ("scrambled DCT, 10%", lambda s: ScrambledDCT(s, 0.1), 0.02),
    ("scrambled DCT, 90%", lambda s: ScrambledDCT(s, 0.9), 0.1),
    ("variable-density Fourier, 24%", fourier, 0),
    ("Cartesian lines, 25%", lambda s: MaskedFourier(patterns.cartesian_mask(s, 0.25), True), 0.01),
    ("motion blur, 15 pixels", lambda s: Convolution(patterns.motion_kernel(15, 30), s), 0.01),
    ("a 40×40 hole", hole, 0.01),
    ("all pixels", lambda s: Mask(torch.ones(s)), 0.1),
    ("2×2 averages", lambda s: Blockwise(torch.ones(1, 4) / 2, 2, s), 0.01),
    ("CT, 45 views", tomograph, 0.5),
    ("CT, 45 views over 120°", functools.partial(tomograph, span=120), 0.5),
    ("partial Fourier, 5/8, complex", lambda s: MaskedFourier(lines(s, share=5 / 8)), 0.01),
    ("every fourth line", lambda s: MaskedFourier(lines(s, every=4), real=True), 0.01),
    ("4 coils, every third line of 3/4, complex", four_coils, 0.01),
    ("4×4 averages", lambda s: Blockwise(torch.ones(1, 16) / 4, 4, s), 0.01),
    ("blur, every fourth pixel", coarse_camera, 0.01),
    ("all pixels, uneven noise", lambda s: uneven(Mask(torch.ones(s))), 0.05),
    ("scrambled DCT, 25%, uneven noise", lambda s: uneven(ScrambledDCT(s, 0.25)), 0.03),
]


def psnr(estimate, x):
    estimate = estimate if x.is_complex() else estimate.clamp(0, 1)
    return -10 * abs2(estimate - x).mean((-2, -1)).log10()


def problems(stacks, make, deviation):
    torch.manual_seed(0)
    for x in stacks:
        operator = make(x.shape[-2:]).to(x.device)
        has_phase = operator.is_complex and not operator.real_signals
        phase = 2 * plane(x.shape[-2:]).square().real.to(x.device)
        picture = x * torch.exp(1j * phase) if has_phase else x
        y = operator(picture)
        yield picture, y + deviation * torch.randn(y.shape, dtype=y.dtype).to(y.device), operator


def scores(net, x, y, operator, deviation):
    """For each picture: three PSNRs, and three figures of the error map."""
    checked = uvamp.assess(net, y, operator)
    errors, variance = abs2(checked.estimate - x).flatten(1), checked.variance.flatten(1)
    worst = variance.topk(variance.shape[1] // 10).indices
    estimates = operator.adjoint(y), net(y, operator, deviation**2), checked.estimate
    return torch.stack(
        [
            *(psnr(estimate, x) for estimate in estimates),
            10 * (variance.sum(1) / errors.sum(1)).log10().abs(),
            100 * (errors <= 1.96**2 * variance).float().mean(1),
            100 * errors.gather(1, worst).sum(1) / errors.sum(1),
        ]
    )


def quality(net, stacks, rows):
    print("| operator | noise | adjoint | told | untold | gap, dB | inside, % | worst tenth, % |")
    print("| --- " * 8 + "|")
    for name, make, deviation in rows:
        each = [scores(net, *case, deviation) for case in problems(stacks, make, deviation)]
        *psnrs, gap, inside, worst = torch.cat(each, 1)
        cells = [f"{row.mean():.2f}" for row in psnrs]
        cells += [f"{gap.median():.1f}", f"{inside.mean():.1f}", f"{worst.mean():.0f}"]
        print(f"| {name} | {deviation} | {' | '.join(cells)} |", flush=True)


def hqs(net, problem, noise, calls, schedule):
    """Half-quadratic splitting with a falling noise level, as in DPIR (Zhang et al. 2021)."""
    (x, y, operator), (first, last, weight) = problem, schedule
    measurement = net.make_problem(y, operator, noise)

    def fit(estimate, level, weight):
        variance = torch.full_like(measurement.power, level**2)
        message = uvamp.Message(estimate, variance, operator.groups)
        noise = weight * measurement.noise_variance
        step = operator.solve(message, measurement.prepared, noise).step
        return message._replace(value=estimate + step)

    estimate = operator.adjoint(y)
    for index, level in enumerate(first * torch.logspace(0, 1, calls, base=last / first)):
        estimate = Rotated(net.denoiser, index).denoise(fit(estimate, level, weight))
    return float(psnr(fit(estimate, last, 1).value, x).mean())


def against_hqs(net, stacks, rows):
    print("| operator | HQS, 8 calls | 32 calls | network | its calls | to reach each |")
    print("| --- | --- | --- | --- | --- | --- |")
    calls = []
    hook = net.denoiser.head.register_forward_hook(lambda _, __, output: calls.append(len(output)))
    for name, make, deviation in rows:
        # HQS gets the best of these schedules for each operator, found on two crops.
        (crops,) = problems([stacks[0][:2, 64:192, 64:192]], make, deviation)
        weights = (0.25, 1) if deviation else (1,)
        schedules = list(itertools.product((0.2, 0.6), (0.01, 0.02, 0.04), weights))
        (problem,) = problems(stacks[:1], make, deviation)
        finals = []
        for count in (8, 32):
            best = max(schedules, key=functools.partial(hqs, net, crops, deviation**2, count))
            finals.append(hqs(net, problem, deviation**2, count, best))
        calls.clear()
        x, y, operator = problem
        curve = [
            (sum(calls) // len(x), psnr(e, x).mean())
            for e in net.estimates(y, operator, deviation**2)
        ]
        needed = [next((str(n) for n, score in curve if score >= f), "never") for f in finals]
        scores = " | ".join(f"{score:.2f}" for score in (*finals, curve[-1][1]))
        print(f"| {name} | {scores} | {curve[-1][0]} | {', '.join(needed)} |", flush=True)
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
        "hqs": (against_hqs, ONE_OF_EACH),
    }
    arguments = parser(__doc__)
    arguments.add_argument("--tables", nargs="+", default=["published", "others"], choices=tables)
    options = arguments.parse_args()
    net, stacks = uvamp.load(options.model, options.device), read_stacks(options)
    for run, rows in map(tables.get, options.tables):
        run(net, stacks if rows is PUBLISHED else stacks[:1], rows)
        print()
