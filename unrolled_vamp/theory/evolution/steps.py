"""The recursions of AMP and VAMP for large N, driven through the layers' own half-steps."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import OutsideTheory
from unrolled_vamp.core.messages import Estimate, Message, damp, extrinsic, resolution
from unrolled_vamp.core.tensors import to_precision
from unrolled_vamp.layers.amp import AMPLayer
from unrolled_vamp.layers.vamp import VAMPLayer
from unrolled_vamp.networks.base import Network
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.theory.evolution.signals import Signals
from unrolled_vamp.theory.evolution.stand_in import StandIn

_CLIPPING_TOLERANCE = 0.02


class LayerLaw(NamedTuple):
    """One layer in the limit. A row holds covariances with the earlier layers, then a variance."""

    mse: Tensor
    assumed: Tensor
    divergence: Tensor
    denoiser_row: Tensor
    """For r − x at the denoiser's input."""
    linear_row: Tensor
    """For the error that enters the linear step."""
    errors: Tensor
    """Samples of x̂ − x."""
    denoiser: Denoiser | None
    """The function of r alone that gives x̂, unless damping or a final stage mixes in more."""


def amp_laws(
    net: Network, signals: Signals, noise_variance: float, ratio: float
) -> Iterator[LayerLaw]:
    """E[PⱼPₖ] = σ² + E[eⱼeₖ]/δ, where e is the error that a layer starts from."""
    power = _positive(signals.power + noise_variance * ratio)
    errors = signals.errors(signals.zeros())
    history: deque[Tensor] = deque(maxlen=signals.memory)
    for layer in net.layers:
        assert isinstance(layer, AMPLayer)
        history.append(errors)
        linear_row = torch.stack([signals.inner(earlier, errors) for earlier in history])
        row = _resolvable(noise_variance + linear_row / ratio, power)
        assumed = layer.assumed(Message(row[-1], row[-1]), power).variance
        denoised = layer.denoiser(signals.observe(row, assumed, layer.denoiser))
        errors = signals.errors(denoised.value)
        if layer.damping is not None:
            errors = torch.lerp(history[-1], errors, layer.damping.value.to(errors.dtype))
        direct = layer.denoiser if layer.damping is None else None
        mse = signals.inner(errors, errors)
        yield LayerLaw(mse, assumed, denoised.divergence, row, linear_row, errors, direct)


class _LinearSteps:
    """E[PⱼPₖ] = ⟨aⱼaₖ⟩ E[QⱼQₖ] + ⟨bⱼbₖ⟩ σ², where a and b are a step's responses mode by mode."""

    def __init__(self, signals: Signals, matrix: StandIn, noise_variance: float) -> None:
        self.signals, self.matrix, self.noise_variance = signals, matrix, noise_variance
        self.history: deque[tuple[Tensor, Tensor]] = deque(maxlen=signals.memory)

    def rows(self, errors: Tensor, responses: Tensor) -> tuple[Tensor, Tensor]:
        self.history.append((errors, responses))
        q_row, p_row = [], []
        for earlier, others in self.history:
            q_row.append(self.signals.inner(earlier, errors))
            p_row.append(self.matrix.error_of(responses, q_row[-1], self.noise_variance, others))
        return torch.stack(q_row), torch.stack(p_row)


def vamp_laws(
    net: VAMP,
    signals: Signals,
    noise_variance: float,
    matrix: StandIn,
    start: tuple[float, float] | None,
) -> Iterator[LayerLaw]:
    """:meth:`VAMPLayer.forward`, with a message's value replaced by samples of its error."""
    assumed_noise = noise_variance if net.noise_variance is None else net.noise_variance
    power = _positive(signals.power + noise_variance * matrix.ratio / matrix.mean_square)
    first = net.first_message(Message(signals.zeros(), power), power)
    message = Message(signals.errors(first.value), first.variance)
    steps = _LinearSteps(signals, matrix, noise_variance)
    for index, layer in enumerate(net.layers):
        assert isinstance(layer, VAMPLayer)
        linear = layer.linear_half(*matrix.impulses(message.variance, assumed_noise, power))
        given = start if index == 0 else None
        # A given start owes nothing to the matrix, so it is independent of all that follows.
        q_row, row = steps.rows(message.value, linear.value * (given is None))
        assumed = torch.full_like(power, given[0]) if given else linear.variance
        row = _resolvable(row + given[1] if given else row, power)
        noisy = signals.observe(row, assumed, layer.denoiser)
        denoised, new = layer.denoising_half(noisy, to_precision(power, noisy.variance))
        if index < net.depth - 1 or layer.final is not None:
            _check_unclipped(layer, denoised, row[-1] / power)
        errors = signals.errors(denoised.value)
        mse = signals.inner(errors, errors)
        new = Message(signals.errors(new.value), new.variance.double())
        message = new if layer.damping is None or given else damp(new, message, layer.damping.value)
        if layer.measure_variance:
            error = signals.inner(message.value, message.value)
            measured = matrix.measured_variance(error, noise_variance, assumed_noise)
            message = layer.bounds.clip_variance(message._replace(variance=measured), power)
        if layer.final is not None:
            impulse, measurement = matrix.impulses(message.variance, assumed_noise, power)
            correction = layer.final(impulse, measurement)
            variances, last_row = steps.rows(message.value, extrinsic(correction, impulse).value)
            mse = matrix.error_of(impulse.value + correction.step, variances[-1], noise_variance)
            last = signals.observe(_resolvable(last_row, power), assumed, layer.denoiser)
            fresh = correction.complement * signals.errors(last.value)
            errors = correction.divergence * message.value + fresh
        direct = layer.denoiser if layer.final is None else None
        yield LayerLaw(mse, assumed, denoised.divergence, row, q_row, errors, direct)


def _check_unclipped(layer: VAMPLayer, denoised: Estimate, relative_error: Tensor) -> None:
    change = layer.bounds.clip_divergence(denoised).divergence - denoised.divergence
    # Once the signal is recovered exactly, nothing is left to go wrong.
    if (change.abs() * (relative_error > 1e-11)).mean() > _CLIPPING_TOLERANCE:
        raise OutsideTheory(
            "State evolution does not hold for this network: a denoiser's divergence leaves its "
            "bounds, so the Onsager step no longer frees the error from the matrix."
        )


def _positive(power: Tensor) -> Tensor:
    """As in a network, a zero signal without noise takes any scale."""
    return power.where(power > 0, 1)


def _resolvable(row: Tensor, power: Tensor) -> Tensor:
    variance = row[-1:].clamp(power * resolution(torch.float64), power * 1e100)
    return torch.cat([row[:-1], variance])
