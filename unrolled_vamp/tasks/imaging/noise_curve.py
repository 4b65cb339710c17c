"""Noise that depends on a picture's brightness, as shot noise does, read off the picture itself."""

import numpy as np
import scipy.fft
import scipy.ndimage
import scipy.stats
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from unrolled_vamp.core.tensors import is_concrete
from unrolled_vamp.operators.base import Operator

# The numbers in this file were chosen on simulations. Blocks of this side are sorted by brightness
# into so many bins, and this share of each bin is taken to hold only noise.
_BLOCK, _BINS, _SMOOTHEST = 8, 8, 0.2
_BLOCKS_PER_SIDE, _LEAST_BLOCKS = 100, 400
# Texture can pass for noise, but does not follow a line. So this many bins must be within this
# share of the line.
_LEAST_BINS, _TOLERANCE = 5, 0.25
# The noise is uneven if its variance rises by this factor, or if this share of the blocks is blank.
_LEAST_RISE, _LEAST_BLANK = 2.0, 0.01
_SMOOTHING = 1.5  # The brightness at a pixel is a Gaussian mean of this deviation, in pixels.


def found_weights(pictures: Tensor, is_colour: bool = False) -> tuple[Tensor, Tensor]:
    """Weights for noisy pictures (*batch, H, W), and each one's σ², which is 0 if it is unknown.

    It is known where the noise is clearly uneven. The other pictures get weights of 1. Colour
    pictures, (*batch, 3, H, W), get one result for all opponent colours, each of which has about
    the mean variance of red, green and blue.
    """
    planes = pictures.cpu().double().numpy(force=True).reshape(-1, *pictures.shape[-2:])
    variances = torch.tensor(np.stack([_variances(plane) for plane in planes])).view(pictures.shape)
    if is_colour:
        variances = variances.sum(-3) / variances.count_nonzero(-3).clamp_min(1)
    noise = variances.mean((-2, -1), keepdim=True)
    return (noise / variances).nan_to_num(1).to(pictures), noise[..., 0, 0].to(pictures)


def only_denoises(operator: Operator, y: Tensor) -> bool:
    """Whether y is real pictures themselves, with noise, and its values can be read."""
    is_whole = operator.input_shape == y.shape[-2:] and operator.rows == operator.columns
    may_be = is_whole and operator.has_orthonormal_rows and not operator.is_complex
    return (
        may_be
        and is_concrete(y)
        and y.is_floating_point()
        and y.numel() > 0
        and operator(y).equal(y)
    )


def _variances(picture: np.ndarray) -> np.ndarray:
    """Each pixel's noise variance, a · brightness + b, or zeros unless the noise is clearly uneven.

    It is uneven if it rises with the brightness, or if a part is blank, as a black bar is. Among
    blocks of like brightness, those with the least power at middle frequencies are smooth, and
    their high frequencies show the noise.
    """
    if min(picture.shape) < _BLOCK:
        return np.zeros_like(picture)
    step = max(min(picture.shape) // _BLOCKS_PER_SIDE, 1)
    blocks = sliding_window_view(picture, (_BLOCK, _BLOCK))[::step, ::step]
    is_blank = (np.ptp(blocks, axis=2) == 0).any(-1) | (np.ptp(blocks, axis=3) == 0).any(-1)
    blocks = blocks[~is_blank]
    if len(blocks) < _LEAST_BLOCKS or not np.isfinite(picture).all():
        return np.zeros_like(picture)
    power, brightness = scipy.fft.dctn(blocks, axes=(1, 2), norm="ortho") ** 2, blocks.mean((1, 2))
    order = np.add(*np.indices((_BLOCK, _BLOCK)))
    middle, high = (
        power[:, band].mean(1) for band in ((order > 2) & (order < _BLOCK), order >= _BLOCK)
    )
    bins = np.array_split(brightness.argsort(), _BINS)
    smooth = [like[middle[like] <= np.quantile(middle[like], _SMOOTHEST)] for like in bins]
    levels, texture, shown = (
        np.array([values[chosen].mean() for chosen in smooth])
        for values in (brightness, middle, high)
    )
    slope, offset, *_ = scipy.stats.theilslopes(shown, levels, method="joint")
    line, is_white = slope * levels + offset, texture < shown
    fits = is_white & (abs(shown - line) < _TOLERANCE * line)
    if fits.sum() >= _LEAST_BINS and line[-1] > _LEAST_RISE * line[0]:
        variances = slope * scipy.ndimage.gaussian_filter(picture, _SMOOTHING) + offset
        return variances.clip(shown.min() / 4)  # The line may reach 0 beyond the darkest bin.
    # Texture only adds to what a bin shows, so the bins near the quietest give even noise.
    is_quiet = is_white & (shown < (1 + 2 * _TOLERANCE) * shown.min())
    is_hidden = is_blank.mean() > _LEAST_BLANK and is_quiet.any()
    return np.full_like(picture, shown[is_quiet].mean() if is_hidden else 0)
