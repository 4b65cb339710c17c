"""How an operator treats pictures, found by probing it, whatever its class."""

import math
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import abs2, is_concrete, seeded, to_complex
from unrolled_vamp.layers.mean_mode import MeanMode
from unrolled_vamp.operators.base import Operator, Problem
from unrolled_vamp.operators.groups import Blocks
from unrolled_vamp.operators.iterative import IterativeOperator, confine
from unrolled_vamp.operators.transforms.patterns import frequency_radius
from unrolled_vamp.tasks.imaging.fields import curvature, laplacian, window_means

MIXING_FEATURES, FEATURES = 4, 9  # The mixing test gives the first of an operator's features.
WEAK = 0.02  # A mode is weak if its s² is below this share of the mean.
_LEAST_PER_BLOCK = 20  # Fewer measurements cannot tell a block's variance.
_NOISE_SUBSPACE = 0.15  # With this share of y in weak modes, they alone tell the noise level.
_FAINT = 30  # A sample is faint if its energy is at most this many noise variances.
_WINDOW, _DRAWS = 11, 4  # Noise is summed over windows of this side, and averaged over draws.
_CACHE: weakref.WeakKeyDictionary[Operator, "OperatorFeatures"] = weakref.WeakKeyDictionary()


def picture_spectrum(like: Tensor) -> Tensor:
    """The amplitude of each frequency in a typical picture of unit variance, shaped (H, W)."""
    radius = frequency_radius(tuple(like.shape[-2:]), like.device).to(like.real.dtype)
    power = (radius.square() + 0.02**2) ** -1.25
    return (power / power.mean()).sqrt()


def draw_probes(operator: Operator, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
    """A random picture with a typical spectrum, and white noise on y. Both have unit variance."""
    white = torch.randn(operator.input_shape, generator=generator, dtype=torch.float32)
    white = white.to(operator.device).expand(*operator.batch_shape, *white.shape)
    phases = torch.fft.fft2(white).sgn()
    picture = torch.fft.ifft2(phases * picture_spectrum(white), norm="ortho").real
    if operator.is_complex and not operator.real_signals:
        picture = to_complex(picture)
    dtype = torch.complex64 if operator.is_complex else torch.float32
    noise = torch.randn(operator.output_shape, generator=generator, dtype=dtype)
    noise = noise.to(operator.device).expand(*operator.batch_shape, *noise.shape)
    return picture, operator.check_measurements(noise)


def ridge_problem(
    operator: Operator, y: Tensor, zeros: Tensor, ridge: Tensor | float
) -> tuple[Message, Any, Tensor]:
    """The arguments of a solve that gives (AᴴA + ridge ⟨s²⟩)⁻¹ Aᴴ y."""
    ones = torch.ones_like(operator.signal_mean(zeros.real))
    message = Message(zeros, operator.per_signal(ones), operator.groups)
    noise = ones * operator.energy(y) * (ridge / operator.columns)
    prepared = operator.prepare(y)
    if isinstance(operator, IterativeOperator):  # A probe need not converge, so it does not warn.
        prepared = prepared._replace(budget=operator.iterations)
    return message, prepared, noise


def weaker_part(operator: Operator, y: Tensor, zeros: Tensor) -> Tensor:
    """The part of y in the modes whose s² is below about a tenth of the measured ones' mean."""
    ridge = 0.1 * operator.columns / operator.rank
    return y - operator.product(operator.step(*ridge_problem(operator, y, zeros, ridge)))


def band_energies(picture: Tensor) -> Tensor:
    """The energy of the picture, its detail and its finest detail, in windows: (3, ..., h, w)."""
    bands = picture, laplacian(picture), curvature(curvature(picture, -1), -2)
    return torch.stack([window_means(abs2(band), _WINDOW) for band in bands])


class OperatorFeatures(nn.Module):
    """What test pictures show of an operator. Tensors are shaped (*operator.batch_shape, ...).

    VAMP needs its linear stage to turn any error e into noise that is unrelated to e, white, and
    even over each variance group. Masks, blurs and Fourier samples do not.

    Attributes:
        mixes: Whether the operator does.
        mean_mode: How it measures a constant. With ``has_strong_mean``, it mixes only once the
            mean is taken from y, as patterns of 0 and 1 do.
        live: The entries of y that depend on x, of which there are ``rows``.
        vector: Numbers of order one, by which the learned parts tell operators apart.
        picture_energy: The ‖A x‖² of a typical picture of unit variance.
        weak_shares: The energy that unit noise leaves in each entry of y, in the weak modes.
        weak_modes: Their sum, which counts those modes.
        has_noise_subspace: Whether there are enough weak modes to tell the noise level.
        response: The :func:`band_energies` of the picture that would explain unit noise.
        weaker_modes: If it mixes, the energy of the :func:`weaker_part` of unit noise.
        leaks: If it mixes, the energy that a unit of error in each pixel leaves in that part.
        kernel_side: The longer side of its ``kernel`` if it is a real, linear blur, or else 0.

    >>> from unrolled_vamp import Mask, ScrambledDCT
    >>> [OperatorFeatures(A).mixes for A in (ScrambledDCT((64, 64), 0.1), Mask(torch.eye(64)))]
    [True, False]
    """

    live: Tensor
    rows: Tensor
    vector: Tensor
    picture_energy: Tensor
    weak_modes: Tensor
    weak_shares: Tensor
    response: Tensor
    weaker_modes: Tensor
    leaks: Tensor

    @torch.inference_mode(False)  # It may be kept for a later call that trains.
    @torch.no_grad()
    def __init__(self, operator: Operator) -> None:
        super().__init__()
        if len(operator.input_shape) < 2:
            raise InputError(
                f"A network for pictures needs signals shaped (H, W), not {operator.input_shape}. "
                "For a matrix on flattened pictures, use Blockwise(matrix, shape, shape)."
            )
        generator = seeded(0, "profile")
        picture, noise = draw_probes(operator, generator)
        total, ones = operator.sum_measurements, torch.ones_like(picture)
        flat, seen = operator.product(ones), operator.product(picture)
        # A user's function may give 0 off its mask, and there y shows no noise.
        energy, rows = total(abs2(seen)), total(seen != 0).clamp_min(1).float()
        self._keep(live=seen != 0, rows=rows)
        self.sees_mean = bool((total(abs2(flat)) > 1e-6 * energy).all())
        self.mean_mode = MeanMode(operator, ones)
        mixing = self._test_mixing(operator, picture)
        if self.mixes:
            weaker = weaker_part(operator, noise, 0 * ones)
            leaks, echoes = (abs2(operator.adjoint_product(each)) for each in (weaker, noise))
            # The same draw gives ‖A‖_F² as well, so dividing by that cancels its sampling error.
            ratio = operator.energy(energy) / operator.columns / operator.signal_mean(echoes)
            ratio = ratio * total(self.live * abs2(noise)) / rows
            leaks = leaks * operator.per_signal(ratio)
            self._keep(weaker_modes=total(self.live * abs2(weaker)), leaks=leaks)
        kernel = getattr(operator.unweighted, "kernel", None)
        # The error of a linearized camera would look like that of a wrong kernel.
        is_plain = not (operator.is_complex or hasattr(operator.unweighted, "tangent"))
        self.kernel_side = max(kernel.shape) if is_plain and kernel is not None else 0

        passed, weak_shares = self.split_weak(operator, noise, 0 * ones)
        weak_modes = total(weak_shares)
        self.has_noise_subspace = bool((weak_modes > _NOISE_SUBSPACE * rows).all())
        draws = 1 if self.has_noise_subspace else _DRAWS
        noises = (draw_probes(operator, generator)[1] for _ in range(1, draws))
        others = (band_energies(self.split_weak(operator, each, 0 * ones)[0]) for each in noises)
        gain = energy / operator.columns
        # The scales and offsets bring each feature near 0. Trained weights depend on them.
        more = [
            (weak_modes / rows + 1e-3).log() / 3 + 1,
            (operator.signal_mean(abs2(passed)) * gain).clamp(1e-2, 1e3).log() / 3,
            (energy / operator.energy(energy)).clamp(0.1, 1e3).log() / 2 - 0.5,
            operator.signal_mean(confine(operator, ones.real)) - 1,
            (rows * (operator.equations / operator.rows / operator.columns)).clamp_max(8).log() / 2,
        ]
        self._keep(
            vector=torch.cat([mixing, *more], -1),
            picture_energy=energy,
            weak_modes=weak_modes,
            weak_shares=weak_shares,
            response=sum(others, band_energies(passed)) / draws,
        )

    def _keep(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)

    def _test_mixing(self, operator: Operator, picture: Tensor) -> Tensor:
        """Set ``mixes`` and ``has_strong_mean``, and return the features that the test shows."""
        error = (picture + 1) * torch.where(torch.logical_or(*_patches(picture)), 0.1, 1.0)
        is_noise, features = _probe(operator, confine(operator, error))
        self.mixes = self.has_strong_mean = False
        if (confine(operator, error) != error).any():
            return features
        self.mixes = is_noise and bool(
            (_through_lmmse(operator, torch.ones_like(error))[1] < 1.6).all()
        )
        if self.mean_mode.is_strong(self.mixes):
            centred = self.mean_mode.fitted(operator, error, 0 * operator.product(error))
            self.mixes = self.has_strong_mean = _probe(operator, centred)[0]
        return features

    def split_weak(self, operator: Operator, y: Tensor, zeros: Tensor) -> tuple[Tensor, Tensor]:
        """The smallest picture that explains y, and each entry's energy in the weak modes."""
        step = operator.step(*ridge_problem(operator, y, zeros, WEAK))
        return step, self.live * abs2(y - operator.product(step))

    def weak_noise(self, problem: Problem, x: Tensor, robust: bool) -> tuple[Tensor, Tensor]:
        """The step from x that fits y, and the noise variance that the weak modes then show.

        Flaws of a scan, such as wrong maps or motion, grow with the signal. So a ``robust``
        estimate reads a spectrum's noise from its faint samples.
        """
        operator, total = problem.operator, problem.operator.sum_measurements
        seen = operator.product(x)
        step, left = self.split_weak(operator, problem.y - seen, problem.zeros())
        noise = total(left) / self.weak_modes.clamp_min(1e-12)
        if robust and operator.is_complex and self.has_noise_subspace:
            faint = operator.per_measurement(_FAINT * (noise + problem.noise_variance))
            # A wrong map leaks one coil's signal into another, so all coils' power counts. The
            # weights fall faster than the flaws grow, or each strong sample would add a bias.
            has_coils = len(operator.output_shape) > 2
            power = abs2(seen).mean(-3, keepdim=True) if has_coils else abs2(seen)
            weights = (faint / (faint + power)).square()
            noise = total(weights * left) / total(weights * self.weak_shares)
        return step, noise


def features_of(operator: Operator) -> OperatorFeatures:
    """The operator's features, cached for as long as it lives, unless it can be trained."""
    if torch.compiler.is_compiling() or operator.has_gradient or list(operator.parameters()):
        return OperatorFeatures(operator)
    features = _CACHE.get(operator)
    if features is None or features.vector.device != operator.device:
        features = OperatorFeatures(operator)
        if is_concrete(features.vector):
            _CACHE[operator] = features
    return features


def _through_lmmse(operator: Operator, error: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Pass an error in r₂ through the LMMSE stage and its Onsager step.

    Returns the error left in r₁, the stage's gain along the error (ideally 1), and its 1 − α₂.
    """
    problem = ridge_problem(operator, operator.product(error), torch.zeros_like(error), 0.1)
    step, _, complement = operator.solve(*problem)
    step = step / complement
    along = operator.signal_mean((error.conj() * step).real)
    return step - error, along / operator.signal_mean(abs2(error)), complement


def _patches(picture: Tensor) -> tuple[Tensor, Tensor]:
    """Two regions in which the probing error is faint: the lower half, and vertical stripes."""
    rows, columns = (torch.arange(length, device=picture.device) for length in picture.shape[-2:])
    return (2 * rows >= len(rows))[:, None], columns % 10 >= 5


def _probe(operator: Operator, error: Tensor) -> tuple[bool, Tensor]:
    """Whether the linear stage turns this error into even, white noise, and how nearly."""
    mean = operator.signal_mean
    noise, gain, complement = _through_lmmse(operator, error)
    noise = noise / (operator.groups.mean(abs2(noise)) + 1e-12).sqrt()
    power = mean(abs2(noise)) + 1e-12
    neighbours = [mean((noise.conj() * noise.roll(1, axis)).real) / power for axis in (-2, -1)]
    correlation = torch.maximum(*neighbours)
    evenness = torch.minimum(
        *(
            mean(abs2(noise) * part) / (power * part.float().mean() + 1e-12)
            for part in _patches(error)
        )
    )
    # The limits lie between what scrambled transforms and what masks and blurs give.
    is_noise = ((gain - 1).abs() < 0.5) & (correlation < 0.2) & (evenness > 0.6)
    if isinstance(operator.groups, Blocks):
        is_noise &= operator.rows >= _LEAST_PER_BLOCK * math.prod(operator.groups.grid)
    features = [
        mean(complement).clamp_min(0.02).log() - math.log(0.25),
        gain.clamp(0.5, 30).log() - 0.5,
        2 * correlation,
        evenness.clamp_max(1.2) - 0.5,
    ]
    return bool(is_noise.all()), torch.cat(features, -1)
