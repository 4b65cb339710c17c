"""A denoiser that was trained at one noise deviation σ₀, used at any other."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from unrolled_vamp.core.messages import Groups, Message

Outputs = tuple[Tensor, Tensor | None]
"""The estimate, and each entry's posterior variance if the denoiser gives it."""

# The greatest deviation of a picture that the denoiser is shown, as a share of white, and the side
# of the window over which removed noise is measured. Both were chosen by experiment with a DnCNN.
_CONTRAST, _WINDOW = 0.17, 7


def rescaled(
    denoise: Callable[[Message], Outputs], message: Message, deviation: float, is_picture: bool
) -> Outputs:
    """g(k r)/k, where the gain k = σ₀/√t brings the noise to the ``deviation`` that g knows.

    g is taken to be real, so it gets the two parts of complex values one at a time.
    """
    r, t, groups = message
    if r.is_complex():
        parts = Message(torch.stack([r.real, r.imag]), t / 2, groups)
        mean, variance = rescaled(denoise, parts, deviation, is_picture)
        return torch.complex(*mean), None if variance is None else variance.sum(0)
    gain, level = deviation / t.sqrt(), torch.full_like(t, deviation**2)
    shown = gain * r
    if is_picture:
        shown = _amplified(lambda z: denoise(Message(z, level, groups))[0], message, deviation)
    mean, variance = denoise(Message(shown, level, groups))
    removed = (shown - mean) / gain
    if is_picture:
        # Where more than the noise's energy was removed, the rest was detail, and is put back.
        energy = removed.square().reshape(-1, 1, *r.shape[-2:])
        energy = functional.avg_pool2d(energy, _WINDOW, 1, _WINDOW // 2, count_include_pad=False)
        removed = removed * t / energy.reshape(r.shape).maximum(t)
    return r - removed, None if variance is None else variance / gain**2


def _amplified(denoise: Callable[[Tensor], Tensor], message: Message, deviation: float) -> Tensor:
    """A picture of ordinary brightness and contrast, which holds r's noise at this deviation.

    A CNN with biases fails on k r for a large k, since it has never seen such contrast. So a first
    pass splits r into a clean picture and fine detail, which has the noise. Only that is amplified.
    """
    r, t, groups = message
    average, white = Groups(groups.axes).mean, 1.0 if deviation < 1 else 255.0
    centred = r - average(r)
    unit = (average(t) / deviation**2).maximum(average(centred**2) / (_CONTRAST * white) ** 2)
    ordinary = white / 2 + centred / unit.sqrt()
    clean = denoise(ordinary)
    return clean + (ordinary - clean) * deviation * (unit / t).sqrt()
