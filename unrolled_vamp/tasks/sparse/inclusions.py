"""The inclusions and intervals of ``reconstruct``, which are worked out when first read."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import abs2, matmul, to_precision
from unrolled_vamp.tasks.sparse.attempts import Outcome, take
from unrolled_vamp.tasks.sparse.design import Design
from unrolled_vamp.tasks.sparse.sampling import sample
from unrolled_vamp.tasks.sparse.supports import Model, Signal

FIELDS = ("inclusion", "unbiased", "standard_error")
_MOVES = 1000
_FEW = 8
_WORKING_ENTRIES = 2**19


class Evidence(NamedTuple):
    """What VAMP found for the unit columns, and what a sampler needs to correct it."""

    active: Tensor
    centre: Tensor
    centre_variance: Tensor
    modes: Tensor
    unreachable: Tensor
    least_noise: Tensor
    scale: Tensor
    """y's unit: 0 for a y of zeros, and NaN for one that is not finite."""
    is_doubtful: Tensor

    @classmethod
    def of(cls, design: Design, best: Outcome, least_noise: Tensor, scale: Tensor) -> Self:
        # A prior that is fitted to few clear entries can come to include noise.
        chance = 2 * math.log(100 * design.operator.columns) * best.centre_variance
        is_vague = ((abs2(best.centre) > chance).sum(1) < _FEW) & (best.active > 0.5).any(1)
        is_doubtful = (is_vague & ~best.is_good | design.is_coherent) & (scale > 0).squeeze(1)
        found = best.active, best.centre, to_precision(best.centre_variance, best.active)
        return cls(*found, best.modes, best.unreachable, least_noise, scale, is_doubtful)


class Inclusions:
    """``inclusion``, ``unbiased`` and ``standard_error`` by name, for signals of this shape."""

    def __init__(
        self,
        design: Design,
        basis: Tensor | None,
        evidence: Evidence,
        batch: torch.Size,
        shape: tuple[int, ...],
    ) -> None:
        self.design, self.basis, self.evidence = design, basis, evidence
        self.shapes = (*batch, len(design.group)), (*batch, *shape), (*batch, *shape)
        self._fields: dict[str, Tensor] = {}

    @torch.no_grad()
    def __call__(self, name: str) -> Tensor:
        if not self._fields:
            evidence = self.evidence
            model = Model.of(self.design) if evidence.is_doubtful.any() else None
            rows = torch.arange(len(evidence.scale), device=evidence.scale.device)
            chunks = rows.split(max(1, _WORKING_ENTRIES // len(self.design.group)))
            parts = [self._expand(take(evidence, chunk), model) for chunk in chunks]
            fields = map(torch.reshape, map(torch.cat, zip(*parts, strict=True)), self.shapes)
            self._fields = dict(zip(FIELDS, fields, strict=True))
        return self._fields[name]

    def _expand(self, evidence: Evidence, model: Model | None) -> list[Tensor]:
        design, home = self.design, evidence.scale.device
        found = evidence.active, evidence.centre, evidence.centre_variance
        for row in evidence.is_doubtful.nonzero().flatten().tolist():
            assert model is not None
            signal = Signal.of(
                evidence.modes[row], evidence.unreachable[row], evidence.least_noise[row]
            )
            posterior = sample(model, signal, evidence.active[row], _MOVES)
            for field, values in zip(found, posterior[:3], strict=True):
                field[row] = torch.from_numpy(values)
        active, centre, spread, scale = (
            f.to(design.group.device) for f in (*found, evidence.scale)
        )
        centre, spread = design.expand_interval(centre, spread)
        if self.basis is not None:
            gains = abs2(self.basis).T
            centre, spread = matmul(centre, self.basis.T), spread.nan_to_num(posinf=0) @ gains
            spread = spread.masked_fill(gains[design.is_zero].sum(0) > 1e-24, torch.inf)
        fields = (
            design.expand_inclusion(active) * scale.sign().where(scale >= 0, torch.nan),
            centre * scale,
            torch.where(spread.isinf(), spread, spread.sqrt() * scale),
        )
        return [to_precision(field, active).to(home) for field in fields]
