"""The network that detects symbols."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from unrolled_vamp.core.checks import check_count, check_flag
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import WHOLE_VECTOR, Message, resolution
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import TensorLike, as_tensor, is_concrete, to_complex, to_precision
from unrolled_vamp.core.values import twin
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.solver import Readout, Solution, iterate
from unrolled_vamp.layers.vamp import VAMPLayer
from unrolled_vamp.networks.base import Network
from unrolled_vamp.networks.weights import check_weights
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.tasks.wireless.channel import Channel
from unrolled_vamp.tasks.wireless.constellations import Constellation
from unrolled_vamp.tasks.wireless.readout import BitReadout
from unrolled_vamp.tasks.wireless.tempered import Role, TemperedEP

MAX_DEPTH = 1000


@register
class Detector(Network):
    """Detects the symbols x in y = H x + w, with a new H at every call. :func:`detect` runs it.

    ``net(y, H, noise_variance)`` is the symbols' posterior mean and ``net.llr`` gives the bits'
    log-likelihood ratios; both are differentiable. Each layer (see :class:`TemperedEP`) lowers
    the denoiser's temperature, down to 1. One layer alone is the LMMSE detector. A
    :class:`BitReadout` forms the LLRs from three of the layers.

    Args:
        constellation: the symbols' alphabet.
        depth: the number of layers.
        learn: whether the dampings and the perceptrons are trained.
        hidden: the width of a learned :class:`StepPerceptron` in all but the last three layers,
            or 0 for none.
        readout_hidden: the width of the readout's perceptron, or 0 for none.
        reuse: whether a system with at least twice as many receivers as senders factorizes in only
            three layers, and takes classical steps. By default it does unless the network learns.

    >>> from unrolled_vamp import PSK
    >>> Detector(PSK(2))([0.9, -1.2], torch.eye(2), noise_variance=0.1)
    tensor([ 1.0000, -1.0000], dtype=torch.float64)
    """

    def __init__(
        self,
        constellation: Constellation,
        depth: int = 10,
        *,
        learn: bool = False,
        hidden: int = 0,
        readout_hidden: int = 0,
        reuse: bool | None = None,
    ) -> None:
        super().__init__(None)
        depth = check_count("depth", depth, high=MAX_DEPTH)
        self.hidden = check_count("hidden", hidden, low=0, high=1024)
        self.readout_hidden = check_count("readout_hidden", readout_hidden, low=0, high=1024)
        self.learn = check_flag("learn", learn)
        own = copy.deepcopy(check_constellation(constellation))
        self.is_complex = own.is_complex
        self.reuse = reuse = not self.learn if reuse is None else bool(reuse)
        for number in range(1, depth + 1):
            role: Role = "renew" if number in (depth // 3, 5 * depth // 6) else "keep"
            heat = (depth - number) / max(depth - 1, 1)
            # The last layers have no perceptron, so the LLRs come from unadjusted variances.
            width = hidden if number <= depth - 3 else 0
            rule = TemperedEP(own, heat, role if reuse else "always", width)
            self.stack([VAMPLayer(own, rule=rule)])
        self.readout = BitReadout(self.readout_hidden)
        self.requires_grad_(self.learn)

    @property
    def constellation(self) -> Constellation:
        """The symbols' alphabet."""
        return check_constellation(self.denoiser)

    def with_constellation(self, constellation: Constellation) -> Self:
        """A detector of other symbols that shares this one's weights."""
        own = copy.deepcopy(check_constellation(constellation)).to(next(self.parameters()).device)
        sizes = {"spacing": own.spacing, "energy": own.energy, "bits": own.bits_per_symbol}
        layers = [
            twin(layer, denoiser=own, rule=twin(layer.get_submodule("rule"), **sizes))
            for layer in self.layers
        ]
        return twin(self, layers=nn.ModuleList(layers), is_complex=own.is_complex)

    def operator_for(self, given: Any) -> Channel:
        given = self.operator if given is None else given
        if given is None:
            raise InputError(
                "A detector has no channel of its own: call net(y, H, noise_variance)."
            )
        return given if isinstance(given, Channel) else Channel(getattr(given, "entries", given))

    def make_problem(
        self,
        y: TensorLike,
        operator: Any = None,
        noise_variance: TensorLike | None = None,
        prior_llr: TensorLike | None = None,
        *,
        weights: TensorLike | None = None,
    ) -> Problem:
        if weights is not None:  # Each signal has its own matrix anyway, so that is scaled.
            y = self.operator_for(operator).check_measurements(y)
            gains = check_weights(weights, y).sqrt().expand(y.shape)
            y = gains * y.where(gains != 0, 0)
            operator = gains.unsqueeze(-1) * self.operator_for(operator).entries
        channel, y, prepared, noise, power, *_ = super().make_problem(y, operator, noise_variance)
        assert isinstance(channel, Channel)
        if y.is_complex() and not self.is_complex:
            # The real and the imaginary part of y are two real measurements of real symbols.
            matrix = to_complex(channel.entries)
            stacked = torch.cat([matrix.real, matrix.imag], -2)
            return self.make_problem(torch.cat([y.real, y.imag], -1), stacked, noise / 2, prior_llr)
        # The rounding error of HᴴH acts as noise, so it is a floor under σ².
        rounding = channel.rounding(prepared).amin(-1, keepdim=True) * self.constellation.energy
        side = None
        if prior_llr is not None:
            side = self.constellation.beliefs(
                check_prior(prior_llr, y, channel, self.constellation)
            )
        return Problem(channel, y, prepared, torch.maximum(noise, rounding), power, side)

    def first_state(self, problem: Problem) -> State:
        zeros, points = problem.zeros(), self.constellation
        mean, variance = (to_precision(moment, zeros) for moment in points.moments())
        if (side := problem.side) is not None:
            # A message of infinite variance says nothing, so this posterior is the decoder's prior.
            prior = points.posterior(Message(zeros, variance * math.inf, WHOLE_VECTOR), side)
            # A symbol whose LLRs are all zero starts exactly as it would without them.
            has_llrs = side.levels.flatten(0, 1).any(0)
            mean, floor = prior.mean.where(has_llrs, mean), resolution(variance.dtype) * variance
            variance = prior.variance.clamp_min(floor).where(has_llrs, variance)
        first = Message(zeros + mean, variance.expand(zeros.shape), problem.operator.groups)
        return State(estimate=first.value, noisy=first, denoised=first.value, message=first)

    def llr(
        self,
        y: TensorLike,
        operator: Any,
        noise_variance: TensorLike,
        prior_llr: TensorLike | None = None,
    ) -> Tensor:
        """log P(bit = 0 | y) / P(bit = 1 | y), shaped (*batch, N, bits_per_symbol)."""
        llr = self.extrinsic(self.make_problem(y, operator, noise_variance, prior_llr))
        return llr if prior_llr is None else llr + as_tensor(prior_llr).to(llr)

    def extrinsic(self, problem: Problem) -> Tensor:
        """The LLRs without each bit's own a-priori one, for a problem from ``make_problem``."""
        readout = Readout(self._read_llrs, (0, max(self.depth // 3 - 1, 0), self.depth - 1))
        layers = self._steps(list(self.layers))
        return iterate(layers, problem, self.first_state, readout=readout).state.estimate

    def _read_llrs(self, solution: Solution, states: Sequence[State]) -> Solution:
        """The solution with LLRs as its estimate, from the first, an early and the last layer."""
        problem, state, points = solution.problem, solution.state, self.constellation
        if self.depth == 1:
            llr = points.llr(state.noisy, problem.side)
        else:
            llr = self.readout(states, problem, points)
        return solution._replace(state=state._replace(estimate=llr))


def check_constellation(constellation: Any) -> Constellation:
    """The argument, after a check that it is a :class:`Constellation`."""
    if not isinstance(constellation, Constellation):
        raise InputError(
            "constellation must be QAM(order), PSK(order) or Constellation(values), not a "
            f"{type(constellation).__name__}."
        )
    return constellation


def check_prior(
    prior_llr: TensorLike, y: Tensor, channel: Channel, points: Constellation
) -> Tensor:
    """A-priori LLRs on y's device and in its precision, after a check of their shape."""
    prior = as_tensor(prior_llr, "prior_llr")
    shape = (*y.shape[:-1], channel.columns, points.bits_per_symbol)
    if prior.shape != shape:
        mend = f" Pass prior_llr.reshape{shape}." if prior.numel() == math.prod(shape) else ""
        raise InputError(
            f"prior_llr has shape {tuple(prior.shape)}, but it must have that of the LLRs, "
            f"(*batch, senders, bits per symbol) = {shape}.{mend}"
        )
    if prior.is_complex():
        raise InputError("prior_llr must be real: log P(bit = 0) / P(bit = 1).")
    if is_concrete(prior) and prior.isnan().any():
        raise InputError(
            "prior_llr holds NaN. Give 0 for an unknown bit, and ±inf for a known one."
        )
    return to_precision(prior, y).to(y.device)
