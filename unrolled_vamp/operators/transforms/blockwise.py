"""One small matrix applied to every block of a signal."""

import math

import torch
from torch import Tensor, nn

from unrolled_vamp.core.checks import check_fixed_matrix
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Correction, Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.shapes import Shape, check_shape
from unrolled_vamp.core.tensors import TensorLike, abs2, matmul, to_double
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.operators.base import Operator, Problem, variance_from_residual
from unrolled_vamp.operators.groups import Blocks
from unrolled_vamp.operators.matrices.dense import Dense
from unrolled_vamp.operators.spectral import wiener_filter


class _SameShapeBlocks(nn.Module):
    """The solve for all blocks of one shape. A block at an edge uses only some columns of Φ.

    ``inside`` marks those columns, and ``members`` holds the indices of the blocks.
    """

    def __init__(self, matrix: Tensor, inside: Tensor, members: Tensor) -> None:
        super().__init__()
        self.columns = int(inside.sum())
        seen = matrix * inside
        self.is_unmeasured = not seen.any()
        # Dense refuses a zero matrix, so Φ stands in for one, and forward zeroes its gains.
        self.factors = Dense(matrix if self.is_unmeasured else seen)
        self.members = nn.Buffer(members, persistent=False)

    def forward(self, residual: Tensor, variance: Tensor, noise: Tensor) -> Correction:
        residual, variance = (part.index_select(-2, self.members) for part in (residual, variance))
        s = self.factors.singular_values.like(noise) * (not self.is_unmeasured)
        gains, divergence, complement = wiener_filter(s, variance, noise, self.columns)
        step = self.factors.synthesize(gains * self.factors.rotate(residual))
        return Correction(step, divergence, complement.clamp_min(torch.finfo(s.dtype).tiny))


@register
class Blockwise(Operator):
    """y_b = Φ x_b for each block b, with one variance for each block.

    The signal, (*batch, *shape), is padded with zeros to whole blocks of side ``block`` (or of that
    shape), which are taken and flattened row by row. y is (*batch, blocks, rows of Φ).

    >>> Blockwise(torch.ones(1, 4), block=2, shape=(2, 3))(torch.ones(2, 3))
    tensor([[4.],
            [2.]])
    """

    groups: Blocks

    def __init__(self, matrix: TensorLike, block: Shape, shape: Shape) -> None:
        values, shape = to_double(check_fixed_matrix(matrix)), check_shape("shape", shape)
        sides = check_shape("block", block)
        sides = sides * len(shape) if len(sides) == 1 else sides
        if len(sides) != len(shape) or math.prod(sides) != values.shape[1]:
            raise InputError(
                f"The matrix has shape {tuple(values.shape)}, but it needs one column for each of "
                f"the {math.prod(sides)} entries of a block {sides} of a signal {shape}."
            )
        groups = Blocks(sides, shape)
        super().__init__(shape, (math.prod(groups.grid), len(values)))
        self.matrix, self.block, self.shape, self.groups = FixedArray(values), sides, shape, groups
        self.is_complex = values.is_complex()
        inside = groups.split(torch.ones(shape, dtype=torch.bool, device=values.device))
        kinds, remaining = [], torch.arange(len(inside), device=values.device)
        while len(remaining):
            alike = (inside[remaining] == inside[remaining[0]]).all(-1)
            kinds.append(_SameShapeBlocks(values, inside[remaining[0]], remaining[alike]))
            remaining = remaining[~alike]
        self.kinds = nn.ModuleList(kinds)
        order = torch.cat([kind.members for kind in kinds]).argsort()
        self.order = nn.Buffer(order, persistent=False)
        self.block_energies = FixedArray((abs2(values).sum(0) * inside).sum(-1, keepdim=True))

    def product(self, x: Tensor) -> Tensor:
        return matmul(self.groups.split(x), self.matrix.like(x).T)

    def adjoint_product(self, y: Tensor) -> Tensor:
        return self.groups.join(matmul(y, self.matrix.like(y).conj()))

    def energy(self, like: Tensor) -> Tensor:
        return self.block_energies.like(like).sum(0)

    def error_variance(self, message: Message, problem: Problem) -> Tensor:
        y = problem.y
        residual = abs2(y - self.product(message.value)).sum(-1, keepdim=True)
        noise = y.shape[-1] * problem.noise_variance.unsqueeze(-1)
        return self.groups.spread(
            variance_from_residual(residual, noise, self.block_energies.like(y))
        )

    def solve(self, message: Message, prepared: Tensor, noise_variance: Tensor) -> Correction:
        residual = prepared - self.product(message.value)
        variance = self.groups.split(message.variance.expand(message.value.shape))[..., :1]
        parts = [kind(residual, variance, noise_variance.unsqueeze(-1)) for kind in self.kinds]
        step, divergence, complement = (
            torch.cat(fields, -2).index_select(-2, self.order)
            for fields in zip(*parts, strict=True)
        )
        spread = self.groups.spread
        return Correction(self.groups.join(step), spread(divergence), spread(complement))
