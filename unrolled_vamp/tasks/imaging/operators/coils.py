"""MRI with several receiver coils."""

import math

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_count, check_detached, check_finite
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.shapes import check_mask
from unrolled_vamp.core.tensors import TensorLike, abs2, to_complex, to_double
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.operators.iterative import IterativeOperator


@register
class MultiCoil(IterativeOperator):
    """y_c = mask · F(S_c x), with F(x) = fftshift(fft2(ifftshift(x), norm="ortho")).

    ``maps`` holds the sensitivities S, shaped (coils, H, W). ``mask`` is (H, W), or (H, 1) or
    (1, W) for whole lines. The mask and k-space are centred, as scanners and BART store them: DC is
    at [H // 2, W // 2]. For slices with different maps or masks, give either one leading axes.

    x is (*batch, H, W) and y is (*batch, coils, H, W). Entries of y outside the mask are ignored.
    Where every map is 0, x is taken to be 0, and ``support`` is False. The noise is assumed to be
    white: see :func:`whiten_coils`.

    An object that folds over needs ``sets=2``, and maps shaped (sets, coils, H, W), as
    ``coil_maps(kspace, sets=2)`` gives them. x is then (*batch, sets, H, W), and coil c sees
    Σ_s S_sc x_s. The picture is the root sum of squares over the sets.

    >>> scanner = MultiCoil(torch.full((4, 2, 2), 0.5), [[0, 1], [0, 1]])
    >>> scanner(torch.ones(2, 2))[0].abs().round()
    tensor([[0., 0.],
            [0., 1.]])
    """

    def __init__(
        self,
        maps: TensorLike,
        mask: TensorLike,
        iterations: int = 200,
        tolerance: float | None = None,
        *,
        sets: int = 1,
    ) -> None:
        maps, mask = check_coil_array("maps", check_detached("maps", maps)), check_mask(mask)
        if check_count("sets", sets) > 1 and maps.shape[-4:-3] != (sets,):
            raise InputError(
                f"With sets={sets}, maps must be shaped ({sets}, coils, H, W), not "
                f"{tuple(maps.shape)}."
            )
        power = abs2(to_double(maps))
        power = power.sum(-4) if sets > 1 else power  # It is shaped as y.
        shape, mask = tuple(maps.shape[-2:]), _fit_mask(mask, power).to(maps.device)
        signal, support = (sets, *shape) if sets > 1 else shape, (maps != 0).any(-3)
        super().__init__(signal, tuple(maps.shape[-3:]), iterations, tolerance, support=support)
        self.is_complex, self.sets = True, sets
        self.batch_shape = tuple(torch.broadcast_shapes(power.shape[:-3], mask.shape[:-2]))
        self.maps, self.mask = FixedArray(maps), FixedArray(mask)
        # If the slices have different masks, M is their mean number of samples.
        self.rows = round(maps.shape[-3] * float(mask.sum((-2, -1)).mean()))
        sampled_share = mask.double().mean((-2, -1))
        self._energy = (power.sum((-3, -2, -1)) * sampled_share).unsqueeze(-1)
        if not (self._energy > 0).all():
            raise InputError("A slice's maps or mask are all zero, so y says nothing about it.")
        # The shifts of a centred FFT are phase ramps on either side of a plain one.
        ramp = _shift_ramp(shape[0])[:, None] * _shift_ramp(shape[1])
        ramp, centre = ramp.to(maps.device), (shape[0] // 2, shape[1] // 2)
        self.before = FixedArray(ramp * maps)
        self.after = FixedArray(ramp * ramp[centre].conj() * mask.unsqueeze(-3))
        self.to(maps.device)

    def measured(self, like: Tensor) -> Tensor:
        return self.mask.like(like).unsqueeze(-3)

    def product(self, x: Tensor) -> Tensor:
        seen = self.before.like(x) * x.unsqueeze(-3)
        seen = seen.sum(-4) if self.sets > 1 else seen
        return self.after.like(x) * (torch.fft.fft2(seen, norm="ortho") if x.numel() else seen)

    def adjoint_product(self, y: Tensor) -> Tensor:
        # Fᴴ c = conj(F conj(c)), so the large array of maps need not be conjugated.
        samples = self.after.like(y) * y.conj()
        seen = torch.fft.fft2(samples, norm="ortho") if y.numel() else samples
        seen = seen.unsqueeze(-4) if self.sets > 1 else seen
        return (self.before.like(y) * seen).sum(-3).conj().resolve_conj()


def check_coil_array(name: str, array: TensorLike) -> Tensor:
    """A finite complex array shaped (*slices, coils, H, W)."""
    tensor = check_finite(name, array)
    if tensor.ndim < 3 or tensor.numel() == 0:
        raise InputError(
            f"{name} must be shaped (coils, H, W), not {tuple(tensor.shape)}. "
            f"For a single coil, pass {name}[None]."
        )
    return to_complex(tensor)


def _fit_mask(mask: Tensor, maps: Tensor) -> Tensor:
    """The mask expanded to (*slices, H, W), or an error if it does not suit the maps."""
    shape, slices = maps.shape[-2:], maps.shape[:-3]
    if mask.ndim == maps.ndim and mask.shape[-3] in (1, maps.shape[-3]):  # Shaped as k-space is.
        if not (mask == mask[..., :1, :, :]).all():
            raise InputError(
                "mask has an axis for the coils, but they do not share their samples. If that axis "
                "is for slices, pass maps[None]."
            )
        mask = mask[..., 0, :, :]
    pairs = zip(mask.shape[::-1], (*slices, *shape)[::-1], strict=False)
    fits = [own in (1, wanted) or (wanted == 1 and k > 1) for k, (own, wanted) in enumerate(pairs)]
    if mask.ndim < 2 or not all(fits):
        hint = "Give whole lines the shape (H, 1) or (1, W)."
        if mask.shape[-2:] == maps.shape[-3:-1]:
            hint = "If the coils lie along the last axis, move it before H and W."
        elif mask.shape[-2:] == shape[::-1] != shape:
            hint = "Transpose one of them."
        raise InputError(
            f"mask has shape {tuple(mask.shape)}, but maps shaped {tuple(maps.shape)} need "
            f"{tuple(shape)}, or one such for each slice. {hint}"
        )
    return mask.expand(*mask.shape[:-2], *shape)


def _shift_ramp(length: int) -> Tensor:
    """The phase ramp that stands for a circular shift by ``length // 2`` in the other domain."""
    turns = (torch.arange(length) * (length // 2) % length).double() / length
    return torch.exp(2j * math.pi * turns)
