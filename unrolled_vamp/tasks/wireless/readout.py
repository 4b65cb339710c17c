"""From a detector's layers to LLRs that are as sure as they should be."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.layers.base import State
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.tasks.wireless.bits import bit_llrs, log_add, log_sum
from unrolled_vamp.tasks.wireless.constellations import Constellation
from unrolled_vamp.tasks.wireless.tempered import TemperedState, dense, misfit

# Fitted to the bits' cross-entropy on random systems from 2×2 to 64×32, erring towards doubt.
_LOG_ODDS = (-3.5, -1.4)  # of the first and of the early layer, at the last one's evidence
_EVIDENCE_SLOPE, _DECISION_SLOPE = 1.45, 0.8
_LOCKING_HEAT, _FAILURE_HEAT, _MISFIT_HEAT = 0.12, 0.35, 0.2
_FEATURES = 36
_TINY = 1e-18


class View(NamedTuple):
    """What one layer makes of y. Lengths are in units of the constellation's spacing."""

    llr: Tensor
    """Extrinsic, shaped (bits, *batch, N)."""
    estimate: Tensor
    scatter: Tensor
    """Each symbol's posterior variance."""
    variance: Tensor
    """t₁, untempered."""
    evidence: Tensor
    """Expectation propagation's estimate of log p(y), (*batch, 1), up to a constant."""
    decided: Tensor
    """log p(y, x) of the likeliest symbols, up to the same constant: a floor under log p(y)."""

    @classmethod
    def of(cls, state: State, problem: Problem, points: Constellation) -> "View":
        """The view of the layer that left this state."""
        before, linear, factorization, _ = state.get(TemperedState)
        (r1, t1, _), (r2, t2, _), side = linear, before, problem.side
        rows = problem.operator.rows * (1.0 if problem.y.is_complex() else 0.5)
        levels, scores = points.scores(linear)
        llr = bit_llrs(scores, None if side is None else side.bits).flatten(0, 1)

        scores = scores if side is None else scores + side.levels
        best = scores.max(0, keepdim=True).indices
        symbols = points.join(levels.expand(scores.shape).gather(0, best)[0]).to(r1.dtype)
        decided = -rows * misfit(symbols, problem)
        if side is not None:
            decided = decided + side.levels.gather(0, best).sum((0, 1)).sum(-1, keepdim=True)

        # The Gaussian model's evidence, with each symbol's Gaussian in turn replaced by its points.
        gap = (r1 - r2) / (t1 + t2)
        gaussian = (factorization.overlap() + abs2(gap) * t1).sum(-1, keepdim=True)
        evidence = rows * (gaussian / problem.operator.rows - misfit(r2 + gap * t2, problem))
        evidence = evidence + log_sum(scores).sum(0).sum(-1, keepdim=True)

        assert state.divergence is not None
        unit = points.spacing
        scatter = state.divergence * state.noisy.variance / unit**2
        return cls(llr, state.estimate / unit, scatter, t1 / unit**2, evidence, decided)


class BitReadout(nn.Module):
    """Mixes the bit probabilities of the first layer, an early one and the last.

        P(bit) = Σₖ wₖ Pₖ(bit);    LLR = log P(0) / P(1), divided by a temperature T ≥ 1

    The first layer is vague but true. The last is sharp, but takes the other symbols as known, so
    it is sure even where several are wrong together. Each weight wₖ grows with the layer's
    evidence for y. T grows where a symbol's column has a near twin, along which two errors cancel,
    and where the estimate fits y badly. A symbol that meets no interference keeps its exact LLRs.

    With a width ``hidden``, a perceptron adjusts the weights and temperatures for each symbol. It
    reads only ratios, and its output starts at zero.
    """

    def __init__(self, hidden: int = 0) -> None:
        super().__init__()
        widths = (_FEATURES, hidden, hidden, 7) if hidden else ()
        self.perceptron = nn.ModuleList(map(nn.Linear, widths, widths[1:]))
        for parameter in self.perceptron[-1:].parameters():
            nn.init.zeros_(parameter)

    def forward(self, views: Sequence[View], problem: Problem, points: Constellation) -> Tensor:
        """The extrinsic LLRs, (*batch, N, bits_per_symbol), from the three views."""
        first, early, last = views
        gains, nearest, crowding = _columns(problem.prepared.gram)
        alone = (problem.noise_variance / points.spacing**2 / gains).clamp(_TINY, 1 / _TINY)
        interference = (1 - alone / first.variance).clamp_min(0)
        own = last.evidence.maximum(last.decided)
        leads = torch.stack([first.evidence, early.evidence]) - own
        betterments = torch.stack([first.decided, early.decided]) - last.decided
        # How much surer the last layer is than the first, and than if the twin were unknown.
        sharpening = _log(first.variance / last.variance).clamp(0, 8)
        locking = _log(alone / (last.variance * (1 - nearest).clamp_min(1e-4))).clamp(0, 8)
        unfit = _log(misfit(last.estimate * points.spacing, problem)).clamp(-3, 8)

        odds = _EVIDENCE_SLOPE * leads.asinh() + _DECISION_SLOPE * betterments.relu().asinh()
        weights = torch.stack([*map(torch.add, odds, _LOG_ODDS), torch.zeros_like(own)])
        heat = _LOCKING_HEAT * locking + _FAILURE_HEAT * sharpening * leads[0].sigmoid()
        temperature = 1 + interference * (heat + _MISFIT_HEAT * unfit.relu())
        llrs = torch.stack([view.llr for view in views])
        if self.perceptron:
            shared = [nearest, crowding.log1p(), crowding.mean(-1, True).log1p(), interference]
            shared += [_level(alone), sharpening / 2, locking, unfit, *leads.asinh() / 2]
            shared += [*betterments.asinh() / 2, *betterments.relu().tanh()]
            advice = self._advice(views, shared, problem, points)
            weights = weights + 2 * advice[:3]
            factors = (2 * interference * advice[3:].tanh()).exp()
            llrs, temperature = llrs * factors[:3, None], temperature * factors[3]
        # log P(1) = log P(0) − LLR would round a huge LLR's small side away.
        shared_term = weights[:, None] - log_add(-llrs.abs(), llrs.new_zeros(()))
        llr = log_sum(shared_term + llrs.clamp(max=0)) - log_sum(shared_term - llrs.relu())
        return (llr / temperature).movedim(0, -1).contiguous()

    def _advice(
        self, views: Sequence[View], features: list[Tensor], problem: Problem, points: Constellation
    ) -> Tensor:
        last, channel = views[-1], problem.operator
        size = channel.columns / channel.rows, 2 * channel.columns**-0.5, 2 / points.bits_per_symbol
        features = [*features, *(last.variance.new_full((), min(each, 1.5)) for each in size)]
        for view in views:
            blur = _level(view.variance)
            features += [blur, blur.mean(-1, True), (view.decided - view.evidence).asinh() / 2]
            features += [_level(view.scatter), _level(view.scatter.mean(-1, True))]
        for view in views[:-1]:
            moved = abs2(view.estimate - last.estimate)
            features += [(10 * moved).log1p(), (50 * moved.mean(-1, True)).log1p()]
        values = torch.stack(torch.broadcast_tensors(*features)).clamp(-5, 5)
        *hidden, output = self.perceptron
        for layer in hidden:
            values = silu(dense(layer, values))
        return dense(output, values)


def _columns(gram: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each column's energy, and the largest and the sum of its squared cosines with the others."""
    gains = gram.diagonal(dim1=-2, dim2=-1).real.clamp_min(torch.finfo(gram.dtype).tiny ** 0.8)
    scaled = gram * gains.reciprocal().unsqueeze(-1)
    others = 1 - torch.eye(gram.shape[-1], dtype=gains.dtype, device=gains.device)
    cosines = (scaled * scaled.mT).real * others
    return gains, cosines.amax(-1), cosines.sum(-1)


def _log(ratio: Tensor) -> Tensor:
    return ratio.clamp_min(_TINY).log()


def _level(variance: Tensor) -> Tensor:
    return _log(variance).clamp(-9, 3) / 3 + 1
