"""State evolution of generalized VAMP.

A message is tracked as (1 + bias) · truth + independent noise. The bias is what a mismatched or
learned likelihood leaves, and unlike in VAMP it matters: a converter does not commute with scale.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError, OutsideTheory
from unrolled_vamp.core.messages import Message, resolution
from unrolled_vamp.core.tensors import abs2, seeded
from unrolled_vamp.layers.generalized import GeneralizedVAMPLayer
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.networks.generalized import GeneralizedVAMP
from unrolled_vamp.operators.diagnosis import haar_mismatch
from unrolled_vamp.operators.matrices.dense import Dense
from unrolled_vamp.operators.random.ensembles import Spectrum
from unrolled_vamp.operators.spectral import SpectralOperator
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.theory.evolution.quadrature import noisy_nodes, squared_error
from unrolled_vamp.theory.evolution.stand_in import StandIn, vamp_spectrum

_SAMPLES = 2**17


class Error(NamedTuple):
    """A message's value is (1 + ``bias``) · truth + N(0, ``variance``)."""

    bias: Tensor
    variance: Tensor

    @classmethod
    def split(cls, mean_square: Tensor, along_truth: Tensor, power: Tensor) -> "Error":
        """From E|e|² and E[e · truth] for e = value − truth, and the truth's mean square."""
        bias = along_truth.real / power
        variance = mean_square - bias.square() * power
        return cls(bias, variance.clamp_min(power * resolution(torch.float64)))


class _Stretched(Denoiser):
    """Where a denoiser of ``scale`` · r bends, in terms of r."""

    def __init__(self, denoiser: Denoiser, scale: Tensor) -> None:
        super().__init__()
        self.denoiser, self.scale = denoiser, scale

    def kinks(self, variance: Tensor) -> Tensor:
        return self.denoiser.kinks(variance) / self.scale

    def turning_regions(self, variance: Tensor) -> tuple[Tensor, Tensor]:
        centres, variances = self.denoiser.turning_regions(variance)
        return centres / self.scale, variances / self.scale.square()


def generalized_rows(
    net: GeneralizedVAMP,
    prior: Prior,
    likelihood: Likelihood | None,
    noise_variance: float,
    matrix: Any,
    is_complex: bool,
) -> Iterator[tuple[Tensor, ...]]:
    """Each layer's MSE, true and assumed variance at the denoiser, and divergence.

    The prior is integrated by quadrature. The likelihood is averaged over a fixed quasi-random
    sample, so that a new one needs no theory of its own; that is good to about 0.05 dB.
    """
    if any(weight.any() for weight in net.likelihood.parameters()) and likelihood is None:
        raise InputError(
            "This network has learned its likelihood. Pass the true one as likelihood."
        )
    power = prior.power().reshape(1)
    values, weights, ratio = _spectrum(matrix)
    stand_in = StandIn(Spectrum(values.to(power.device), weights.to(power.device), ratio))
    gain = stand_in.mean_square / ratio
    z, wobble = _normal_pairs(is_complex, power.device)
    z = z * (power * gain).detach().sqrt()
    truth = net.likelihood if likelihood is None else likelihood
    y = truth.sample(z, seeded(0, "state evolution"), noise_variance)
    y = net.likelihood.check(y)
    assumed_noise = torch.full_like(power, net.likelihood.noise_variance)

    seen = abs2(y).mean() / gain  # where a denoiser with no prior starts
    first = net.first_message(Message(torch.zeros_like(power), seen), seen)
    mean, _ = prior.moments()
    along = first.value * mean.conj()
    signal = Error.split(abs2(first.value) - 2 * along.real + power, along - power, power)
    output = signal._replace(variance=signal.variance * gain)
    t2, v1 = first.variance, first.variance * gain
    for layer in net.layers:
        layer = _covered(layer)
        belief = Message((1 + output.bias) * z + output.variance.sqrt() * wobble, v1)
        p2, v2, _ = layer.output_half(belief, y, assumed_noise, power * gain)
        restated = Error.split(abs2(p2 - z).mean(), ((p2 - z) * z.conj()).mean(), abs2(z).mean())

        impulse, measurement = stand_in.impulses(t2, 0.0, power)
        linear = layer.vamp.lmmse(impulse, measurement._replace(noise_variance=v2))
        t1 = t2 * linear.divergence / linear.complement
        share = linear.complement / ratio
        v1 = v2 * share / (1 - share).clamp_min(1e-13)
        noisy, output = _linear(stand_in, linear.step[1], share, signal, restated, power)

        scale = 1 + noisy.bias
        error = noisy.variance / scale.square()
        nodes = noisy_nodes(prior, error, _Stretched(layer.denoiser, scale), t1, is_complex)
        posterior = prior.posterior(nodes._replace(variance=error))
        denoised, message = layer.vamp.denoising_half(
            nodes._replace(value=scale * nodes.value), power
        )
        along = (message.value - posterior.mean) * posterior.mean.conj() - posterior.variance
        signal = Error.split(
            squared_error(message.value, posterior, nodes), nodes.groups.mean(along), power
        )
        t2 = message.variance
        mse = squared_error(denoised.value, posterior, nodes)
        yield mse, noisy.variance + noisy.bias.square() * power, t1, denoised.divergence


def _linear(
    matrix: StandIn, gains: Tensor, share: Tensor, signal: Error, restated: Error, power: Tensor
) -> tuple[Error, Error]:
    """The errors of r₁ and p₁, from those of r₂ and p₂ and the LMMSE stage's gains d."""
    s, mean, ratio = matrix.singular_values.value, matrix.groups.mean, matrix.ratio
    passed, complement = s * gains, share * ratio
    difference = signal.bias - restated.bias
    variance = mean((passed / complement - 1).square()) * (
        signal.variance + difference.square() * power
    )
    variance = variance + mean(gains.square()) / complement.square() * restated.variance

    # p₁ = kept · A r₂ + (1 − kept) · p₂ on each of the M modes; kept is 1 / rest where s = 0.
    rest = (1 - share).clamp_min(1e-13)
    kept = (1 - passed) / rest
    level = mean(s.square() * kept) / matrix.mean_square
    from_signal = (kept - level).square() * difference.square() * power
    from_signal = mean(s.square() * (from_signal + kept.square() * signal.variance)) / ratio
    seen = (s > 0).to(s.dtype)
    unseen = (1 - mean(seen) / ratio).clamp_min(0)
    from_output = mean(seen * (1 - kept).square()) / ratio + unseen * (share / rest).square()
    return Error(restated.bias, variance), Error(
        restated.bias + level * difference, from_signal + from_output * restated.variance
    )


def _normal_pairs(is_complex: bool, device: torch.device) -> Tensor:
    """Two independent standard normal vectors that cover the plane evenly."""
    sobol = torch.quasirandom.SobolEngine(4 if is_complex else 2, scramble=True, seed=0)
    uniform = sobol.draw(_SAMPLES, dtype=torch.float64).clamp(1e-12, 1 - 1e-12)
    normal = torch.special.ndtri(uniform).T.to(device)
    return torch.complex(normal[:2], normal[2:]) / 2**0.5 if is_complex else normal


def _covered(layer: Any) -> GeneralizedVAMPLayer:
    if type(layer) is not GeneralizedVAMPLayer:
        raise OutsideTheory(f"State evolution does not cover a {type(layer).__name__}.")
    if not layer.denoiser.separable:
        reason = f"its denoiser ({type(layer.denoiser).__name__}) does not act entry by entry"
    elif layer.vamp.damping is not None and float(layer.vamp.damping) != 1:
        reason = "damping mixes the errors of successive layers"
    else:
        return layer
    raise OutsideTheory(f"State evolution does not hold for this network: {reason}.")


def _spectrum(matrix: Any) -> Spectrum:
    """The spectrum, if the entries of A x are alike too: the likelihood acts on each alone."""
    spectrum = vamp_spectrum(matrix)
    if not isinstance(matrix, SpectralOperator):
        return spectrum
    s = matrix.singular_values.value
    if len(s) == matrix.rows and s.max() <= 1.01 * s.min():
        return spectrum
    if not isinstance(matrix, Dense) or haar_mismatch(
        Dense.from_config(matrix.right.value.mH, s, matrix.left.value.mH)
    ):
        raise OutsideTheory(
            "Generalized VAMP's state evolution needs orthogonal rows of one length, or random "
            "left singular vectors, and this matrix has neither."
        )
    return spectrum
