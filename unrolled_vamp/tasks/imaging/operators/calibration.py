"""Estimates of the coils' sensitivities, their noise and the picture's phase from a scan."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from unrolled_vamp.core.checks import check_count
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import TensorLike, abs2, to_double, to_precision
from unrolled_vamp.tasks.imaging.operators.coils import check_coil_array

# ESPIRiT calibrates on a square of at most and at least this many samples a side, with a kernel of
# this side. 24 and 6 are its customary sizes.
_LARGEST_CENTRE, SMALLEST_CENTRE, _KERNEL = 24, 8, 6
# The remaining numbers were chosen by experiment. Singular values of the calibration matrix below
# this share of the largest are taken for noise.
_SINGULAR_VALUE_CUTOFF = 0.008
# A pixel has an eigenvalue of 1 for each part of the object on it. Below this, a map is 0.
_EIGENVALUE_CUTOFF = 0.9
# Exact eigenvectors are computed once for each square of this many pixels a side. This many steps
# of subspace iteration then refine them at each pixel.
_GUESS_SPACING, _POWER_STEPS = 3, 4
_MOST_COILS = 128
# To estimate the noise, the samples are split by radius into this many rings of equal count.
_RINGS = 5
_SPIKE = 30  # A sample with this many times its ring's median power is no noise, and is left out.


def coil_maps(kspace: TensorLike, sets: int = 1) -> Tensor:
    """The coils' sensitivities, by ESPIRiT (Uecker et al. 2014) on the fully sampled centre.

    ``kspace`` is (*slices, coils, H, W), centred, and 0 where it was not sampled. The maps have its
    shape. Σ|S_c|² is 1 on and around the object and 0 elsewhere, and their phase is that of
    :func:`fold_phase`.

    Where the object is larger than the field of view, two of its parts fold onto one pixel, and no
    single sensitivity explains both. With ``sets=2``, the maps are (*slices, 2, coils, H, W), for
    ``MultiCoil(maps, mask, sets=2)``. The second set is orthogonal to the first, and is 0 where the
    first is enough.

    >>> x = torch.rand(32, 32, generator=torch.Generator().manual_seed(0))
    >>> kspace = torch.fft.fftshift(torch.fft.fft2(torch.stack([0.6 * x, 0.8 * x])), (1, 2))
    >>> coil_maps(kspace)[:, 16, 16].abs()
    tensor([0.6000, 0.8000])
    """
    kspace = _check_kspace(kspace)
    sets = check_count("sets, which cannot exceed the coils,", sets, high=kspace.shape[-3])
    maps = torch.stack([_espirit(k, sets) for k in kspace.reshape(-1, *kspace.shape[-3:])], 1)
    maps = torch.stack([fold_phase(kspace, each.reshape(kspace.shape)) for each in maps], -4)
    return maps.squeeze(-4)


def fold_phase(kspace: TensorLike, maps: TensorLike) -> Tensor:
    """The maps times the phase of the low-resolution picture, so that x becomes nearly real.

    A denoiser for pictures then has to clean only the real part. |x| does not change. The x under
    the old maps is the new x times the phase of Σ conj(old) · new.
    """
    kspace, maps = _check_scan(kspace, maps)
    pictures = torch.stack([low_resolution(k) for k in kspace.reshape(-1, *kspace.shape[-3:])])
    phase = (maps.conj() * pictures.reshape(kspace.shape)).sum(-3, keepdim=True).sgn()
    return maps * torch.where(phase == 0, 1, phase)


class Whitened(NamedTuple):
    """A scan with mixed coils. Its picture is the given scan's times ``gain``, (*slices, H, W)."""

    kspace: Tensor
    maps: Tensor
    gain: Tensor


def whiten_coils(kspace: TensorLike, maps: TensorLike) -> Whitened:
    """Mix the coils so that their noise is independent and equal, and normalize the maps again.

    The noise's covariance is estimated from the samples farthest from the centre. The more signal
    those still hold, the less the coils are mixed. If that signal and chance can explain all that
    is uneven in the estimate, they are not mixed at all. Recover the picture from ``scan.kspace``
    under ``MultiCoil(scan.maps, mask)``, and divide it by ``scan.gain``. The results are on the
    device of ``kspace``.

    >>> noise = torch.randn(2, 200, 200, generator=torch.Generator().manual_seed(0))
    >>> scan = whiten_coils(noise * torch.tensor([1, 3])[:, None, None], torch.ones(2, 200, 200))
    >>> round(float(scan.kspace[1].std() / scan.kspace[0].std()))
    1
    """
    kspace, maps = _check_scan(kspace, maps)
    covariances = [_noise_covariance(each) for each in kspace.reshape(-1, *kspace.shape[-3:])]
    powers, modes = torch.linalg.eigh(torch.stack(covariances))
    level = powers.mean(-1, keepdim=True)
    # A dead or repeated coil gives a mode with neither noise nor signal. It must not be amplified.
    scales = (level / powers.maximum(1e-3 * level)).sqrt()
    mixing = to_precision((modes * scales.unsqueeze(-2)) @ modes.mH, kspace)
    mixing = mixing.reshape(*kspace.shape[:-3], *mixing.shape[-2:])
    mixed, seen = ((mixing @ a.flatten(-2)).unflatten(-1, a.shape[-2:]) for a in (kspace, maps))
    gain = abs2(seen).sum(-3).sqrt()
    gain = torch.where(gain > 0, gain, 1)
    return Whitened(mixed, seen / gain.unsqueeze(-3), gain)


def _check_kspace(kspace: TensorLike) -> Tensor:
    kspace = check_coil_array("kspace", kspace).detach()
    if kspace.shape[-3] > _MOST_COILS or kspace.shape[-3] > 2 * kspace.shape[-1]:
        raise InputError(
            f"kspace must be shaped (coils, H, W), with at most {_MOST_COILS} coils, not "
            f"{tuple(kspace.shape)}. If the coils lie along the last axis, move it before H and W."
        )
    if not (kspace != 0).flatten(-3).any(-1).all():
        raise InputError("kspace, or a slice of it, is all zero.")
    return kspace


def _check_scan(kspace: TensorLike, maps: TensorLike) -> tuple[Tensor, Tensor]:
    kspace, maps = _check_kspace(kspace), check_coil_array("maps", maps)
    if maps.shape not in (kspace.shape, kspace.shape[-3:]):
        raise InputError(
            f"maps has shape {tuple(maps.shape)}, but it must have kspace's, {tuple(kspace.shape)}."
        )
    return kspace, maps.to(kspace)


def strongest_sample(kspace: Tensor) -> tuple[int, int]:
    """The row and column where a slice's k-space peaks. A linear phase moves that off the middle.

    Each sample's size is multiplied by that of its neighbours, so that a lone spike does not win.
    """
    size = abs2(to_double(kspace)).sum(0).sqrt()
    neighbours = functional.avg_pool2d(size[None], 3, 1, 1, divisor_override=1)[0] - size
    return divmod(int((size * neighbours).argmax()), size.shape[1])


def find_echo(kspace: Tensor) -> tuple[int, int]:
    """The strongest sample, or the middle if a neighbour is missing and may be the true peak."""
    row, column = strongest_sample(kspace)
    is_seen = kspace[:, row - 1 : row + 2, column - 1 : column + 2].any(0).sum() == 9
    return (row, column) if is_seen else (kspace.shape[1] // 2, kspace.shape[2] // 2)


def sampled_centre(kspace: Tensor) -> tuple[slice, slice]:
    """A fully sampled block around the echo, found by moving out its four edges in turn."""
    # The border of unsampled entries stops the block at the edges of k-space.
    sampled, edges = functional.pad((kspace != 0).any(0), (1, 1, 1, 1)), []
    for middle in find_echo(kspace):
        edges += [middle, middle + 1]
    for _, edge in itertools.product(range(_LARGEST_CENTRE), range(4)):
        wider = list(edges)
        wider[edge] += 1 if edge % 2 else -1
        top, bottom, left, right = wider
        is_full = sampled[top + 1 : bottom + 1, left + 1 : right + 1].all()
        if is_full and max(bottom - top, right - left) <= _LARGEST_CENTRE:
            edges = wider
    return slice(*edges[:2]), slice(*edges[2:])


def _fourier_matrix(frequencies: Tensor, length: int, like: Tensor) -> Tensor:
    """exp(2πi k n / length) for each pixel n, counted from the middle, and each frequency k."""
    pixels = torch.arange(length, dtype=torch.float64) - length // 2
    return torch.exp(2j * math.pi / length * torch.outer(pixels, frequencies.double())).to(like)


def low_resolution(kspace: Tensor) -> Tensor:
    """Each coil's picture from the centre alone. A triangular window avoids negative ringing."""
    centre, factors = sampled_centre(kspace), []
    for part, echo, length in zip(centre, find_echo(kspace), kspace.shape[-2:], strict=True):
        places = torch.arange(part.start, part.stop)
        window = (1 - (places - echo).abs() / ((len(places) + 1) // 2)).relu().to(kspace.device)
        factors.append(_fourier_matrix(places - length // 2, length, kspace) * window)
    return factors[0] @ kspace[:, *centre] @ factors[1].T


def is_in_corners(planes: Tensor, times: float) -> bool:
    """Whether the corners hold a tenth of the power, and this many times an equal middle part's."""
    power = abs2(to_double(planes)).sum(0)
    block = [slice(n // 2 - n // 8, n // 2 + n // 8 + 1) for n in power.shape]
    corners = torch.fft.fftshift(power)[*block].sum()
    return bool(corners > times * power[*block].sum() and corners > power.sum() / 10)


def check_shift(kspace: Tensor) -> None:
    """Refuse a slice, (coils, H, W), whose centre lies in the corners."""
    if is_in_corners(kspace, times=10):
        raise InputError(
            "The k-space has its energy in the corners, but its centre must be in the middle, as "
            "in fftshift(fft2(ifftshift(x))). Apply fftshift to the picture's two axes."
        )


def _calibration_data(kspace: Tensor) -> Tensor:
    """The fully sampled centre of one slice, or an error if it has none."""
    check_shift(kspace)
    data = kspace[:, *sampled_centre(kspace)]
    if min(data.shape[1:]) < SMALLEST_CENTRE:
        raise InputError(
            f"The coil maps come from a fully sampled centre of k-space, of at least "
            f"{SMALLEST_CENTRE} x {SMALLEST_CENTRE} samples, but this one has {data.shape[1]} x "
            f"{data.shape[2]}. Give the maps, or find them from a calibration scan."
        )
    return to_double(data)


def _espirit(kspace: Tensor, sets: int) -> Tensor:
    """At each pixel, the leading eigenvectors of the projection onto the centre's patches."""
    data, (coils, height, width) = _calibration_data(kspace), kspace.shape
    rows, columns = (min(_KERNEL, side // 3 + 1) for side in data.shape[1:])
    patches = data.unfold(1, rows, 1).unfold(2, columns, 1).permute(1, 2, 0, 3, 4)
    _, values, kernels = torch.linalg.svd(patches.flatten(2).flatten(0, 1), full_matrices=False)
    kernels = kernels[values > _SINGULAR_VALUE_CUTOFF * values[0]].reshape(-1, coils, rows, columns)

    # The projection is a convolution, whose taps are the kernels' correlations.
    spectra = torch.fft.fft2(kernels, (2 * rows - 1, 2 * columns - 1))
    taps = torch.fft.ifft2(torch.einsum("kcuv,kduv->cduv", spectra, spectra.conj()))
    taps = to_precision(torch.fft.fftshift(taps, (-2, -1)) / (rows * columns), kspace)
    down = _fourier_matrix(torch.arange(1 - rows, rows), height, kspace)
    across = _fourier_matrix(torch.arange(1 - columns, columns), width, kspace)
    taps = torch.einsum("cduv,wv->uwcd", taps, across)
    bands = (torch.tensordot(band, taps, 1) for band in down.split(_GUESS_SPACING))
    return torch.cat([_leading_eigenvectors(band, sets) for band in bands]).permute(3, 2, 0, 1)


def _leading_eigenvectors(matrices: Tensor, sets: int) -> Tensor:
    """The maps (rows, W, coils, sets) on a few rows, from each pixel's (coils, coils) matrix."""
    some = matrices[len(matrices) // 2, ::_GUESS_SPACING]
    guesses = torch.linalg.eigh(some).eigenvectors[..., -sets:].flip(-1)
    vectors = guesses.repeat_interleave(_GUESS_SPACING, 0)[: matrices.shape[1]]
    for _ in range(_POWER_STEPS):
        vectors = matrices @ vectors
    # The vectors span the right subspace. Rayleigh-Ritz finds the eigenvectors within it.
    basis = torch.linalg.qr(vectors).Q
    values, turns = (part.flip(-1) for part in torch.linalg.eigh(basis.mH @ matrices @ basis))
    return torch.where(values.unsqueeze(-2) > _EIGENVALUE_CUTOFF, basis @ turns, 0)


def _noise_covariance(kspace: Tensor) -> Tensor:
    """The covariance between the coils' noise, from the two outermost rings of one slice."""
    sampled, coils = (kspace != 0).any(0), len(kspace)
    rows, columns = ((torch.arange(n, device=kspace.device) - n // 2) / n for n in sampled.shape)
    radius, samples = torch.hypot(rows[:, None], columns)[sampled], kspace[:, sampled]
    if len(radius) < _RINGS * (coils + 16):
        raise InputError(f"{len(radius)} samples are too few to show the noise of {coils} coils.")
    rings = radius.argsort(descending=True, stable=True).tensor_split(_RINGS)[:2]
    power = abs2(to_double(samples)).sum(0)
    rings = tuple(ring[power[ring] <= _SPIKE * power[ring].median()] for ring in rings)
    outer, inner = (z @ z.mH / z.shape[1] for z in (to_double(samples[:, ring]) for ring in rings))
    # The signal's power falls as 1 / frequency² and the noise's does not, so the difference
    # between the two rings estimates the signal in the outer one.
    far, near = (radius[ring].pow(-2).mean() for ring in rings)
    lever = float(far / (near - far))
    signal = (inner - outer) * lever
    # That estimate is too rough to simply subtract. So the signal is replaced by white noise as
    # strong as its strongest mode, which errs towards leaving the coils unmixed.
    strongest = torch.linalg.eigvalsh(signal)[-1].clamp_min(0)
    powers, identity = torch.linalg.eigvalsh(outer - signal), torch.eye(coils).to(outer)
    # From n samples of equal noise, the eigenvalues spread over 4 √(coils / n) times their mean
    # (Marchenko and Pastur). The subtraction adds the sampling errors of both rings.
    chance = 4 * (coils / len(rings[0])) ** 0.5 * math.hypot(1 + lever, lever) * powers.mean()
    is_equal = powers[-1] - powers[0] <= strongest + chance
    return identity if is_equal else outer - signal + strongest * identity
