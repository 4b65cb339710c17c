"""Pictures side by side, each with its PSNR."""

from collections.abc import Mapping

from matplotlib.figure import Figure
from torch import Tensor
from torch.nn import functional

# A larger picture is averaged down to about this side, since Matplotlib copies it many times.
_LARGEST_SIDE = 1000


def shown(picture: Tensor) -> Tensor:
    """The picture as it is drawn: the magnitude of a complex one, and clipped to [0, 1]."""
    return (picture.abs() if picture.is_complex() else picture).detach().cpu().clamp(0, 1)


def psnr(estimate: Tensor, x: Tensor) -> float:
    """The peak signal-to-noise ratio in dB of the pictures as they are drawn."""
    return -10 * float(shown(estimate).sub_(shown(x)).square_().mean().log10())


def side_by_side(x: Tensor, estimates: Mapping[str, Tensor]) -> Figure:
    """The true picture, (H, W) or (3, H, W), and each estimate under its name and PSNR."""
    panels = {"original": x} | {f"{n}: {psnr(e, x):.1f} dB": e for n, e in estimates.items()}
    aspect = min(max(x.shape[-2] / x.shape[-1], 0.2), 3)
    width, step = min(max(x.shape[-1] / 120, 2.2), 6), max(max(x.shape) // _LARGEST_SIDE, 1)
    figure = Figure(figsize=(width * len(panels), width * aspect + 0.35), layout="constrained")
    for axes, (title, picture) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        pixels = functional.avg_pool2d(shown(picture)[None], step, ceil_mode=True)[0]
        axes.imshow(pixels.movedim(0, -1) if pixels.ndim == 3 else pixels, "gray", vmin=0, vmax=1)
        axes.set_title(title, fontsize=10, parse_math=False)
        axes.set_axis_off()
    return figure
