"""How an operator treats pictures, found by probing it, whatever its class."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import abs2, seeded, to_complex
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.groups import Blocks
from unrolled_vamp.operators.transforms.patterns import frequency_radius

TRAITS = 4
_LEAST_PER_BLOCK = 20  # Fewer measurements cannot tell a block's variance.
_WEAK = 0.02  # A mode is weak if its s² is below this share of the mean.


def picture_spectrum(like: Tensor) -> Tensor:
    """The amplitude of each frequency in a typical picture of unit variance, shaped (H, W)."""
    radius = frequency_radius(tuple(like.shape[-2:]), like.device).to(like.real.dtype)
    power = (radius.square() + 0.02**2) ** -1.25
    return (power / power.mean()).sqrt()


def weak_energy(operator: Operator, y: Tensor, zeros: Tensor) -> Tensor:
    """The energy of y in the directions that A hardly reaches, where little but noise can be."""
    step = operator.step(*_ridge_problem(operator, y, zeros, _WEAK))
    return operator.sum_measurements(abs2(y - operator.product(step)))


def _ridge_problem(
    operator: Operator, y: Tensor, zeros: Tensor, ridge: float
) -> tuple[Message, Any, Tensor]:
    ones = torch.ones_like(operator.signal_mean(zeros.real))
    message = Message(zeros, operator.per_signal(ones), operator.groups)
    noise = ones * operator.energy(y) * (ridge / operator.columns)
    return message, operator.prepare(y), noise


class Profile(nn.Module):
    """What one smooth, patchy probe e shows of an operator.

    VAMP needs its linear stage to turn any error e into noise that is unrelated to e, white, and
    even over each variance group. ``mixes`` says whether it does. Masks, blurs and Fourier samples
    do not, and for them the rest is measured too, each shaped (*operator.batch_shape, ...):
    ``traits``, four numbers of order one that tell such operators apart; ``picture_energy``, the
    ‖A x‖² of a picture of unit variance; and ``weak_modes``, the `weak_energy` of unit noise.

    >>> from unrolled_vamp import Mask, ScrambledDCT
    >>> Profile(ScrambledDCT((64, 64), 0.1)).mixes, Profile(Mask(torch.eye(64))).mixes
    (True, False)
    """

    traits: Tensor
    picture_energy: Tensor
    weak_modes: Tensor

    @torch.no_grad()
    def __init__(self, operator: Operator) -> None:
        super().__init__()
        if len(operator.input_shape) < 2:
            raise InputError(
                f"A network for pictures needs signals shaped (H, W), not {operator.input_shape}. "
                "For a matrix on flattened pictures, use Blockwise(matrix, shape, shape)."
            )
        generator = seeded(0, "profile")
        white = torch.randn(operator.input_shape, generator=generator, dtype=torch.float32)
        white = white.to(operator.device).expand(*operator.batch_shape, *white.shape)
        phases = torch.fft.fft2(white).sgn()
        picture = torch.fft.ifft2(phases * picture_spectrum(white), norm="ortho").real
        if operator.is_complex and not operator.real_signals:
            picture = to_complex(picture)
        self.mixes, traits = _probe(operator, picture)
        self.sees_mean = True
        if self.mixes:
            return
        y = operator.product(picture)
        noise = torch.randn(operator.output_shape, generator=generator, dtype=y.dtype)
        noise = operator.check_measurements(noise.to(y.device).expand(y.shape))
        energy = operator.sum_measurements(abs2(y))
        weak_modes = weak_energy(operator, noise, torch.zeros_like(picture))
        flat = operator.sum_measurements(abs2(operator.product(torch.ones_like(picture))))
        self.sees_mean = bool((flat > 1e-6 * energy).all())
        self.register_buffer("traits", traits, persistent=False)
        self.register_buffer("picture_energy", energy, persistent=False)
        self.register_buffer("weak_modes", weak_modes, persistent=False)


def _pass_on(operator: Operator, error: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """What VAMP's linear half leaves of an error, its gain on it (ideally 1), and its 1 − α."""
    problem = _ridge_problem(operator, operator.product(error), torch.zeros_like(error), 0.1)
    step, _, complement = operator.solve(*problem)
    step = step / complement
    along = operator.signal_mean((error.conj() * step).real)
    return step - error, along / operator.signal_mean(abs2(error)), complement


def _probe(operator: Operator, picture: Tensor) -> tuple[bool, Tensor]:
    def mean(field: Tensor) -> Tensor:
        return operator.signal_mean(field)

    rows, columns = (torch.arange(length, device=picture.device) for length in picture.shape[-2:])
    half, stripes = (2 * rows >= len(rows))[:, None], columns % 10 >= 5
    error = (picture + 1) * torch.where(half | stripes, 0.1, 1.0)
    noise, gain, complement = _pass_on(operator, error)
    noise = noise / (operator.groups.mean(abs2(noise)) + 1e-12).sqrt()
    power = mean(abs2(noise)) + 1e-12
    neighbours = [mean((noise.conj() * noise.roll(1, axis)).real) / power for axis in (-2, -1)]
    correlation = torch.maximum(*neighbours)
    evenness = torch.minimum(
        *(
            mean(abs2(noise) * part) / (power * part.float().mean() + 1e-12)
            for part in (half, stripes)
        )
    )
    is_noise = ((gain - 1).abs() < 0.5) & (correlation < 0.2) & (evenness > 0.6)
    if isinstance(operator.groups, Blocks):
        is_noise &= operator.rows >= _LEAST_PER_BLOCK * math.prod(operator.groups.grid)
    # One mode that is seen too well, as the mean is by patterns of 0 and 1, makes VAMP diverge.
    mixes = bool(is_noise.all() and (_pass_on(operator, torch.ones_like(error))[1] < 1.6).all())
    traits = [
        mean(complement).clamp_min(0.02).log() - math.log(0.25),
        gain.clamp(0.5, 30).log() - 0.5,
        2 * correlation,
        evenness.clamp_max(1.2) - 0.5,
    ]
    return mixes, torch.cat(traits, -1)
