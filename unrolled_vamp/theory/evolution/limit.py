"""The denoising step in the limit of large N, where Stein's identity holds exactly."""

from typing import NamedTuple

from torch import Tensor

from unrolled_vamp.core.messages import Message, resolution
from unrolled_vamp.core.tensors import abs2, to_double, to_precision
from unrolled_vamp.layers.base import Layer, State
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.theory.evolution.quadrature import noisy_nodes
from unrolled_vamp.theory.evolution.rotation import dot, root, split
from unrolled_vamp.theory.evolution.signals import Signals
from unrolled_vamp.theory.evolution.stand_in import StandIn


class Denoised(NamedTuple):
    """What state evolution keeps of one denoising step."""

    mse: Tensor
    errors: Tensor
    """x₁ − x at the particles."""
    mismatch: Tensor
    """The Onsager coefficient less the denoiser's true divergence, shaped (count, 1)."""


class _Moments(NamedTuple):
    """Of e = x₁ − α r − (1 − α) x, and of x₁ − x."""

    square: Tensor
    along_signal: Tensor
    mse: Tensor
    slope: Tensor


class Limit:
    """Runs a layer's denoiser on the particles, and takes the chance out of what it passes on.

    The Onsager step leaves e = x₁ − α r − (1 − α) x, which in the limit is uncorrelated with all
    the Gaussians that the matrix has made. Here it is made so, at its exact size. Unless ``ideal``,
    it stays as it is, and the run is a simulation in which a wrong α does its harm.
    """

    def __init__(
        self,
        signals: Signals,
        matrix: StandIn,
        scales: Tensor | float,
        remembers: bool,
        ideal: bool,
    ) -> None:
        self.signals, self.matrix, self.scales = signals, matrix, scales
        self.remembers, self.ideal = remembers, ideal
        self.steps: list[Denoised] = []

    def _flat(self, values: Tensor) -> Tensor:
        return self.signals.space.flat(values * self.scales)

    def __call__(self, layer: Layer, noisy: Message, state: State, problem: Problem) -> State:
        """In place of ``layer.denoise``."""
        signals, x, r = self.signals, self.signals.x, noisy.value
        value, assumed = (
            to_precision(f, signals.like) for f in (r.expand(x.shape), noisy.variance)
        )
        new = layer.denoise(Message(value, assumed, signals.groups), state, problem)
        denoised, truth = to_double(new.denoised), self._flat(x)
        errors, power = denoised - x, dot(truth, truth).clamp_min(1e-300)
        # A likelihood that is not the true one leaves r = (1 + bias) x + Gaussian noise.
        noise = self._flat(r - x)
        bias = dot(noise, truth) / power
        noise = noise - bias * truth
        variance = dot(noise, noise).clamp(power * resolution(power.dtype), power * 1e100)
        exact = None
        if signals.prior is not None:
            new, exact = self._integrate(layer, noisy, state, problem, 1 + bias[0], variance[0])
        assert new.divergence is not None
        new = new._replace(divergence=new.divergence.double())
        alpha = layer.onsager(new)
        assert alpha is not None
        free = self._flat(errors - alpha * (r - x))
        sampled_mse = signals.groups.mean(abs2(errors))
        moments = exact or _Moments(
            dot(free, free),
            dot(free, truth),
            sampled_mse,
            dot(self._flat(errors), noise) / variance,
        )
        if exact:
            errors = errors * root(moments.mse) / root(sampled_mse)
        claimed = signals.groups.mean(alpha.expand(x.shape)).reshape(-1, 1)
        # Once the signal is recovered exactly, nothing is left to go wrong.
        mismatch = (claimed - moments.slope) * (variance > 1e-11 * power)
        self.steps.append(Denoised(moments.mse, errors, mismatch.detach()))
        if self.ideal:
            rotation = self.matrix.right
            others = rotation.directions[:, sorted({0, *rotation.drawn})]
            if not self.remembers:  # Few particles may all miss where the denoiser bends.
                free = self._flat(signals.gaussian())
            size = root(moments.square - moments.along_signal.square() / power)
            free = moments.along_signal / power * truth + size * split(others, free)[2]
            denoised = x + alpha * (r - x) + signals.space.shaped(free) / self.scales
        if not self.remembers:
            self.matrix.forget()
        return new._replace(estimate=denoised, denoised=denoised, noisy=noisy)

    def _integrate(
        self,
        layer: Layer,
        noisy: Message,
        state: State,
        problem: Problem,
        scale: Tensor,
        variance: Tensor,
    ) -> tuple[State, _Moments]:
        """The same step on quadrature nodes, which gives α and any refit exactly too."""
        prior, is_complex = self.signals.prior, self.signals.x.is_complex()
        assert prior is not None
        scale = scale.clamp_min(1e-6)
        variance, assumed = variance / scale.square(), noisy.variance.reshape(1)
        nodes = noisy_nodes(prior, variance, layer.denoiser, assumed, is_complex, scale)
        mean, spread = prior.posterior(nodes._replace(variance=variance))
        r, average = scale * nodes.value, nodes.groups.mean
        new = layer.denoise(Message(r[None, None], noisy.variance, nodes.groups), state, problem)
        alpha = layer.onsager(new)
        assert alpha is not None
        errors, alpha = new.denoised.flatten() - mean, alpha.reshape(1)
        free = errors - alpha * (r - mean)
        return new, _Moments(
            average(abs2(free) + (1 - alpha).square() * spread),
            average((free * mean.conj()).real - (1 - alpha) * spread),
            average(abs2(errors) + spread).reshape(noisy.variance.shape),
            average((errors * (nodes.value - mean).conj()).real + spread) / (scale * variance),
        )
