"""Three ways for state evolution to average over x and r = x + Gaussian noise."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.messages import Groups, Message, Posterior
from unrolled_vamp.core.tensors import abs2, seeded, to_double, to_precision
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.theory.evolution.gaussian_process import GaussianProcess
from unrolled_vamp.theory.evolution.quadrature import WeightedNodes, noisy_nodes, squared_error

_PARTICLES = 2**17
_TAIL_WIDTH = 2.0
_TINY = 1e-300


class Signals(ABC):
    """The true signals of one run of state evolution. Variances are float64."""

    x: Tensor
    """Samples of the signal, beside which :meth:`errors` lie entry for entry."""
    groups: Groups
    power: Tensor
    """E|x|², shaped as a variance."""
    count: int = 1
    """How many signals have a recursion of their own."""
    memory: int | None = None
    """How many layers' errors it can correlate; None for all."""

    @abstractmethod
    def zeros(self) -> Tensor:
        """The estimate x̂ = 0, before the first observation."""

    @abstractmethod
    def observe(self, covariances: Tensor, assumed: Tensor, denoiser: Denoiser) -> Message:
        """The next r = x + p, for a denoiser that is told the variance ``assumed``.

        ``covariances`` holds those of p with the earlier ones, and last its own variance.
        """

    @abstractmethod
    def errors(self, values: Tensor) -> Tensor:
        """Samples of x̂ − x, for estimates made from the last observation."""

    def inner(self, left: Tensor, right: Tensor) -> Tensor:
        """The covariance of two errors."""
        return self.groups.mean((left.conj() * right).real)


class Integrated(Signals):
    """Quadrature over a prior: exact, but one layer at a time. One sample stands for an error."""

    memory = 1

    def __init__(self, prior: Prior, is_complex: bool) -> None:
        self.prior, self.is_complex = prior, is_complex
        self.power = prior.power().reshape(1)
        self.x, self.groups = torch.zeros_like(self.power), Groups()
        self.truth = Posterior(*(moment.reshape(1) for moment in prior.moments()))
        self.nodes = Message(self.x, self.power, WeightedNodes(torch.ones_like(self.x)))

    def zeros(self) -> Tensor:
        return self.x

    def observe(self, covariances: Tensor, assumed: Tensor, denoiser: Denoiser) -> Message:
        self.nodes = noisy_nodes(self.prior, covariances[-1], denoiser, assumed, self.is_complex)
        self.truth = self.prior.posterior(self.nodes._replace(variance=covariances[-1]))
        return self.nodes

    def errors(self, values: Tensor) -> Tensor:
        return squared_error(values, self.truth, self.nodes).clamp_min(_TINY).sqrt()


class Correlated(Signals):
    """Quadrature for each layer's variance, and samples for the correlations between layers."""

    def __init__(self, prior: Prior, is_complex: bool, seed: int) -> None:
        self.exact = Integrated(prior, is_complex)
        self.power = self.exact.power
        self.x, _, self.weights = prior_samples(prior, is_complex, widened=False)
        self.groups = WeightedNodes(self.weights)
        self.noise = GaussianProcess(seeded(seed, "state evolution"), self.groups.mean)

    def zeros(self) -> Tensor:
        return self.x.new_zeros(1 + len(self.x))

    def observe(self, covariances: Tensor, assumed: Tensor, denoiser: Denoiser) -> Message:
        nodes = self.exact.observe(covariances, assumed, denoiser)
        assert isinstance(nodes.groups, WeightedNodes)
        # The samples ride along with no weight, so that they meet the exact divergence.
        weights = torch.cat([nodes.groups.weights, torch.zeros_like(self.weights)])
        samples = self.x + self.noise.draw(covariances, self.x)
        return Message(torch.cat([nodes.value, samples]), nodes.variance, WeightedNodes(weights))

    def errors(self, values: Tensor) -> Tensor:
        errors = values[-len(self.x) :] - self.x
        deviation = self.groups.mean(abs2(errors)).clamp_min(_TINY).sqrt()
        return errors / deviation * self.exact.errors(values[: -len(self.x)])


class Repeats(Groups):
    """A batch that holds each signal ``count`` times: its copies share one mean."""

    def __init__(self, axes: int, count: int) -> None:
        super().__init__(axes)
        self.count = count

    def mean(self, field: Tensor) -> Tensor:
        means = super().mean(field).unflatten(0, (self.count, -1))
        return means.mean(0, keepdim=True).expand(means.shape).flatten(0, 1)


class Sampled(Signals):
    """Given signals, (count, *shape), each with a recursion of its own and ``draws`` noises."""

    def __init__(self, signals: Tensor, draws: int, generator: torch.Generator | None) -> None:
        self.count = len(signals)
        self.like = signals  # the denoiser runs in the signals' own precision
        self.x = to_double(signals).repeat(draws, *(1,) * (signals.ndim - 1))
        self.groups = Repeats(signals.ndim - 1, draws)
        self.power = self.groups.mean(abs2(self.x))
        self.noise = GaussianProcess(generator, self.groups.mean)

    def zeros(self) -> Tensor:
        return torch.zeros_like(self.x)

    def observe(self, covariances: Tensor, assumed: Tensor, denoiser: Denoiser) -> Message:
        r = self.x + self.noise.draw(covariances, self.x)
        return Message(to_precision(r, self.like), to_precision(assumed, self.like), self.groups)

    def errors(self, values: Tensor) -> Tensor:
        return to_double(values) - self.x


def prior_samples(prior: Prior, is_complex: bool, widened: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Sobol points for x and a unit Gaussian z, as many in each component, with their weights.

    ``widened`` draws z wider and weighs it back, which reaches errors of probability 1e-12.
    """
    weights, means, variances = (field[:, None] for field in prior.components())
    count, parts = 2 ** max(8, int(math.log2(_PARTICLES / len(weights)))), 1 + is_complex
    uniform = torch.quasirandom.SobolEngine(2 * parts, scramble=True, seed=0).draw(
        count, dtype=torch.float64
    )
    z, u = torch.special.ndtri(uniform + 2.0**-31).to(weights.device).T.split(parts)
    shares = torch.ones_like(z[0])
    if widened:
        z, shares = _TAIL_WIDTH * z, torch.exp((1 - _TAIL_WIDTH**2) / 2 * z.square().sum(0))
    z, u = (torch.complex(*pair) / math.sqrt(2) if is_complex else pair[0] for pair in (z, u))
    x = means + variances.clamp_min(_TINY).sqrt() * (variances > 0) * u
    return x.flatten(), z.repeat(len(weights)), (weights * shares / shares.sum()).flatten()
