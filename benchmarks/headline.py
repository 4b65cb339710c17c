"""The README's figures on real signals, from data that played no part in any choice.

UNROLLED_VAMP_DATA=DIR python benchmarks/headline.py [pictures recording]

Do not decide anything by these figures, or they will no longer be unbiased.
"""

import os
import runpy
import sys
from pathlib import Path

import numpy as np
from matplotlib.cbook import get_sample_data
from skimage import color, data, io, restoration, util
from sklearn.datasets import load_sample_images

import unrolled_vamp as uvamp


def psnr(estimate, x):
    return -10 * np.log10(np.mean((np.asarray(estimate).clip(0, 1) - x) ** 2))


def pictures():
    """Five sample pictures of other packages, which no recipe or test uses, cut to 256×256."""
    portrait = io.imread(get_sample_data("grace_hopper.jpg", asfileobj=False))
    colours = portrait, *load_sample_images().images
    scenes = [data.moon(), data.page(), *map(color.rgb2gray, colours)]
    net, rng, scores = uvamp.load("image"), np.random.default_rng(0), []
    kernel = uvamp.patterns.gaussian_kernel(1.6).double().numpy()
    for scene in map(util.img_as_float, scenes):
        top, left = (max(side - 256, 0) // 2 for side in scene.shape)
        x = scene[top : top + 256, left : left + 256]
        blur, is_kept = uvamp.Convolution(kernel, x.shape), rng.random(x.shape) < 0.3
        blurred, sampled = blur(x).numpy() + rng.normal(0, 0.01, x.shape), x * is_kept
        estimates = (
            net(blurred, blur),
            restoration.unsupervised_wiener(blurred, kernel, rng=0)[0],
            net(sampled, uvamp.Mask(is_kept)),
            restoration.inpaint_biharmonic(sampled, ~is_kept),
        )
        scores.append([psnr(each, x) for each in estimates])
    report = "Deblurring: {:.1f} dB, Wiener-Hunt {:.1f}. Inpainting: {:.1f} dB, biharmonic {:.1f}."
    print(report.format(*np.mean(scores, 0)))


def recording():
    """The last 12,800 samples of the two leads. The example tests on an earlier stretch."""
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/recording.py"))
    leads = np.load(Path(os.environ["UNROLLED_VAMP_DATA"], "ecg/two-leads.npz"))["recording"]
    past, x = leads[:, : leads.shape[1] * 4 // 5], leads[:, -12_800:].astype(float)
    prior = uvamp.learn_prior(recording=past, window=256, progress=False)
    for name, is_lost in example["gaps"](x.shape).items():
        y = np.where(is_lost, np.nan, x)
        result = uvamp.reconstruct(None, y, prior=prior)
        errors = np.square([result.estimate.numpy() - x, example["wiener"](past, y, 256) - x])
        own, linear = 10 * np.log10(errors[:, is_lost].sum(1) / np.sum(x[is_lost] ** 2))
        covered = np.mean(errors[0, is_lost] < 1.96**2 * result.variance.numpy()[is_lost])
        print(f"Lost: {name}. {own:.1f} dB, Wiener {linear:.1f}; {covered:.0%} in the band")


if __name__ == "__main__":
    for name in sys.argv[1:] or ["pictures", "recording"]:
        {"pictures": pictures, "recording": recording}[name]()
