"""Measurements that do not suit their operator, in ways that would ruin a picture unnoticed."""

import torch
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import abs2, is_eager_on_cpu
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.tasks.imaging.fields import curvature
from unrolled_vamp.tasks.imaging.operators.blur import check_centred


def check_measurements(operator: Operator, y: Tensor) -> None:
    """Raise an ``InputError`` that names the mistake. On a GPU, y is not read and not checked."""
    shape = operator.input_shape
    if len(shape) != 2 or not is_eager_on_cpu(y):
        return
    kernel = getattr(operator, "kernel", None)
    if operator.samples_spectrum:
        _refuse_centred_spectra(operator, y)
    elif kernel is not None and operator.output_shape == shape:  # Only a circular blur keeps it.
        kernel = kernel.like(y)
        check_centred(kernel)
        for axis in (-2, -1):
            _refuse_seams(kernel.movedim(axis, 0).sum(1), y.movedim(axis, -1))


def _refuse_centred_spectra(operator: Operator, y: Tensor) -> None:
    rows, columns = [slice(n // 2 - 2, n // 2 + 3) for n in operator.input_shape]
    power, mask = abs2(y), operator.measured(y)
    assert mask is not None
    samples = float(mask[rows, columns].sum())
    share = power[..., rows, columns].sum((-2, -1)) / power.sum((-2, -1))
    if min(operator.input_shape) >= 8 and (share > max(0.3, 10 * samples / operator.rows)).any():
        raise InputError(
            "y has its energy in the centre, but MaskedFourier has DC at [0, 0]. Pass "
            "torch.fft.ifftshift of y and of the mask, over their last two axes, or use MultiCoil, "
            "whose k-space is centred."
        )


def _refuse_seams(taps: Tensor, y: Tensor) -> None:
    """Refuse a y that jumps across its border, which a circular blur would have smoothed."""
    if y.shape[-1] < 16:
        return
    # A blurred step has a known curvature: `peak` at the step, and `rest` in its neighbourhood.
    bends = abs2(torch.nn.functional.pad(taps, (1, 1)).diff())
    peak = (bends[1:] + bends[:-1]).max()
    rest = bends.sum() - peak
    shown = abs2(curvature(y, -1)).mean(-2)
    seam, inner = shown[..., 0] + shown[..., -1], shown[..., 1:-1]
    near = inner[..., : len(taps)].sum(-1) + inner[..., -len(taps) :].sum(-1)
    if ((seam * rest > 4 * peak * near) & (seam > 40 * inner.mean(-1))).any():
        raise InputError(
            "Convolution is circular, but y was not blurred around its borders: it jumps from one "
            "edge to the opposite one. For a real camera's blur, use Blur(kernel, y.shape[-2:])."
        )
