"""Calibrated log-likelihood ratios, from several of a detector's layers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.layers.base import State
from unrolled_vamp.operators.base import Problem
from unrolled_vamp.tasks.wireless.bits import bit_llrs, log_add, log_sum
from unrolled_vamp.tasks.wireless.constellations import Constellation
from unrolled_vamp.tasks.wireless.tempered import TemperedState, apply_perceptron, misfit

# The next three lines were fitted to the bits' cross-entropy on random systems from 2×2 to 64×32,
# erring towards too little confidence. The log-odds are those of the first and of the early layer
# against the last, at equal evidence. The slopes turn a layer's advantage into more log-odds, and
# the heats are the weights of three signs of overconfidence in the temperature.
_LOG_ODDS = (-3.5, -1.4)
_EVIDENCE_SLOPE, _DECISION_SLOPE = 1.45, 0.8
_NEIGHBOUR_HEAT, _FAILURE_HEAT, _MISFIT_HEAT = 0.12, 0.35, 0.2
_FEATURES = 36
_TINY = 1e-18


class LayerPosterior(NamedTuple):
    """One layer's approximation of p(x | y). Lengths are in units of the points' spacing."""

    llr: Tensor
    """The extrinsic LLRs, shaped (bits, *batch, N)."""
    mean: Tensor
    variance: Tensor
    cavity_variance: Tensor
    """t₁, before the temperature is applied."""
    evidence: Tensor
    """Expectation propagation's estimate of log p(y), shaped (*batch, 1), up to a constant."""
    decision_score: Tensor
    """log p(y, x) at the likeliest symbols, up to the same constant. It is at most log p(y)."""

    @classmethod
    def of(cls, state: State, problem: Problem, points: Constellation) -> "LayerPosterior":
        """The posterior of the layer that left this state."""
        prior, cavity, factorization, _ = state.get(TemperedState)
        (r1, t1, _), (r2, t2, _), side = cavity, prior, problem.side
        rows = problem.operator.rows * (1.0 if problem.y.is_complex() else 0.5)
        levels, scores = points.scores(cavity)
        llr = bit_llrs(scores, None if side is None else side.bits).flatten(0, 1)

        scores = scores if side is None else scores + side.levels
        best = scores.max(0, keepdim=True).indices
        symbols = points.join(levels.expand(scores.shape).gather(0, best)[0]).to(r1.dtype)
        decision = -rows * misfit(symbols, problem)
        if side is not None:
            decision = decision + side.levels.gather(0, best).sum((0, 1)).sum(-1, keepdim=True)

        # This is the evidence under the Gaussian prior (r₂, t₂), corrected for each symbol by the
        # ratio of the cavity's likelihoods under the constellation and under that Gaussian.
        gap = (r1 - r2) / (t1 + t2)
        gaussian = (factorization.log_determinant_terms() + abs2(gap) * t1).sum(-1, keepdim=True)
        evidence = rows * (gaussian / problem.operator.rows - misfit(r2 + gap * t2, problem))
        evidence = evidence + log_sum(scores).sum(0).sum(-1, keepdim=True)

        assert state.divergence is not None
        return cls(
            llr=llr,
            mean=state.estimate / points.spacing,
            variance=state.divergence * state.noisy.variance / points.spacing**2,
            cavity_variance=t1 / points.spacing**2,
            evidence=evidence,
            decision_score=decision,
        )


class BitReadout(nn.Module):
    """Mixes the bit probabilities of the first layer, an early one and the last.

        P(bit) = Σₖ wₖ Pₖ(bit);    LLR = log(P(0) / P(1)) / T, with a temperature T ≥ 1

    The first layer is the LMMSE detector, which is uncertain but calibrated. The last one treats
    the other symbols as known, so it is confident even where several are wrong together. Each
    weight wₖ grows with that layer's evidence for y. T grows where a symbol's column of H is nearly
    parallel to another, since two errors can then cancel, and where the estimate fits y badly. A
    symbol without interference keeps its exact LLRs.

    With a width ``hidden``, a perceptron adjusts the weights and temperatures for each symbol. Its
    inputs are dimensionless, and its output starts at zero.
    """

    def __init__(self, hidden: int = 0) -> None:
        super().__init__()
        widths = (_FEATURES, hidden, hidden, 7) if hidden else ()
        self.perceptron = nn.ModuleList(map(nn.Linear, widths, widths[1:]))
        for parameter in self.perceptron[-1:].parameters():
            nn.init.zeros_(parameter)

    def forward(self, states: Sequence[State], problem: Problem, points: Constellation) -> Tensor:
        """The extrinsic LLRs, (*batch, N, bits_per_symbol), from the three layers' states."""
        first, early, last = layers = [LayerPosterior.of(each, problem, points) for each in states]
        gains, coherence, total_coherence = _column_statistics(problem.prepared.gram)
        # A symbol that was sent alone would have this t₁. The rest of its t₁ is interference.
        alone = (problem.noise_variance / points.spacing**2 / gains).clamp(_TINY, 1 / _TINY)
        interference = (1 - alone / first.cavity_variance).clamp_min(0)
        # These are the advantages of the first and of the early layer over the last.
        last_evidence = last.evidence.maximum(last.decision_score)
        evidence = torch.stack([first.evidence, early.evidence]) - last_evidence
        decision = torch.stack([first.decision_score, early.decision_score]) - last.decision_score
        # Two log-ratios show how confident the last layer is. They compare its t₁ with the first
        # layer's, and with the t₁ if the symbol on the most nearly parallel column were unknown.
        sharpening = _log(first.cavity_variance / last.cavity_variance).clamp(0, 8)
        orthogonal = (1 - coherence).clamp_min(1e-4)
        neighbour = _log(alone / (last.cavity_variance * orthogonal)).clamp(0, 8)
        log_misfit = _log(misfit(last.mean * points.spacing, problem)).clamp(-3, 8)

        odds = _EVIDENCE_SLOPE * evidence.asinh() + _DECISION_SLOPE * decision.relu().asinh()
        log_weights = torch.stack([*map(torch.add, odds, _LOG_ODDS), torch.zeros_like(odds[0])])
        # The layers have probably failed where they grew confident and yet lost evidence.
        heat = _NEIGHBOUR_HEAT * neighbour + _FAILURE_HEAT * sharpening * evidence[0].sigmoid()
        temperature = 1 + interference * (heat + _MISFIT_HEAT * log_misfit.relu())
        llrs = torch.stack([layer.llr for layer in layers])
        if self.perceptron:
            features = [
                coherence,
                total_coherence.log1p(),
                total_coherence.mean(-1, True).log1p(),
                interference,
                _level(alone),
                sharpening / 2,
                neighbour,
                log_misfit,
                *evidence.asinh() / 2,
                *decision.asinh() / 2,
                *decision.relu().tanh(),
                *_layer_features(layers, problem, points),
            ]
            inputs = torch.stack(torch.broadcast_tensors(*features)).clamp(-5, 5)
            shifts, scales = apply_perceptron(self.perceptron, inputs).split([3, 4])
            log_weights, factors = (
                log_weights + 2 * shifts,
                (2 * interference * scales.tanh()).exp(),
            )
            llrs, temperature = llrs * factors[:3, None], temperature * factors[3]
        # Each layer's log P(0) and log P(1) are formed separately. Taking one from the other and
        # the LLR would lose the less likely one to rounding when the LLR is huge.
        likelier = log_weights[:, None] - log_add(-llrs.abs(), llrs.new_zeros(()))
        llr = log_sum(likelier + llrs.clamp(max=0)) - log_sum(likelier - llrs.relu())
        return (llr / temperature).movedim(0, -1).contiguous()


def _layer_features(
    layers: Sequence[LayerPosterior], problem: Problem, points: Constellation
) -> list[Tensor]:
    """The perceptron's inputs about the system's size and each layer, scaled to about 1."""
    last, channel = layers[-1], problem.operator
    system = channel.columns / channel.rows, 2 * channel.columns**-0.5, 2 / points.bits_per_symbol
    features = [last.variance.new_full((), min(each, 1.5)) for each in system]
    for layer in layers:
        noise, gap = _level(layer.cavity_variance), layer.decision_score - layer.evidence
        features += [noise, noise.mean(-1, True), gap.asinh() / 2]
        features += [_level(layer.variance), _level(layer.variance.mean(-1, True))]
    for layer in layers[:-1]:
        moved = abs2(layer.mean - last.mean)
        features += [(10 * moved).log1p(), (50 * moved.mean(-1, True)).log1p()]
    return features


def _column_statistics(gram: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each column's energy, and the largest and the sum of its squared cosines with the others."""
    gains = gram.diagonal(dim1=-2, dim2=-1).real.clamp_min(torch.finfo(gram.dtype).tiny ** 0.8)
    scaled = gram * gains.reciprocal().unsqueeze(-1)
    others = 1 - torch.eye(gram.shape[-1], dtype=gains.dtype, device=gains.device)
    cosines = (scaled * scaled.mT).real * others
    return gains, cosines.amax(-1), cosines.sum(-1)


def _log(ratio: Tensor) -> Tensor:
    return ratio.clamp_min(_TINY).log()


def _level(variance: Tensor) -> Tensor:
    """The log of a variance, as a feature between −2 and 2."""
    return _log(variance).clamp(-9, 3) / 3 + 1
