"""Fast operators that act like Haar matrices: random signs, a transform, a random subset."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from unrolled_vamp.core.checks import check_count, check_positive
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.shapes import Shape, check_shape
from unrolled_vamp.core.tensors import seeded
from unrolled_vamp.operators.spectral import SpectralOperator
from unrolled_vamp.operators.transforms.fast import dct, hadamard, inverse_dct


class Scrambled(SpectralOperator):
    """A = S T D: random signs D, an orthonormal transform T, and a choice S of its outputs."""

    isotropic = has_orthonormal_rows = True
    transform: Callable[..., Tensor]
    """T, called with a tensor and the number of axes to transform. Subclasses set both."""
    inverse_transform: Callable[..., Tensor]

    def __init__(self, shape: Shape, ratio: float, seed: int = 0) -> None:
        shape, ratio = check_shape("shape", shape), check_positive("ratio", ratio, high=1)
        rows = max(1, round(ratio * math.prod(shape)))
        super().__init__(torch.ones(rows), shape, (rows,))
        self.shape, self.ratio, self.seed = shape, ratio, check_count("seed", seed, 0, 2**63 - 1)
        generator = seeded(self.seed, "scrambling")
        bits = torch.randint(2, shape, generator=generator, dtype=torch.int8)
        kept = torch.randperm(self.columns, generator=generator)[:rows]
        self.signs = nn.Buffer(2 * bits - 1)
        self.kept = nn.Buffer(kept.sort().values)

    def analyze(self, x: Tensor) -> Tensor:
        axes = len(self.shape)
        return self.transform(x * self.signs, axes).flatten(-axes).index_select(-1, self.kept)

    def synthesize(self, coefficients: Tensor) -> Tensor:
        spectrum = coefficients.new_zeros(*coefficients.shape[:-1], self.columns)
        spectrum = spectrum.scatter(-1, self.kept.expand(coefficients.shape), coefficients)
        return (
            self.inverse_transform(spectrum.unflatten(-1, self.shape), len(self.shape)) * self.signs
        )


@register
class ScrambledDCT(Scrambled):
    """y = S DCT(d · x), for random signs d. S keeps a random share ``ratio`` of the coefficients.

    x is (*batch, *shape) and y is (*batch, M) with M = round(ratio · N). The rows are orthonormal.

    >>> operator = ScrambledDCT((8, 10), ratio=0.25)
    >>> y = operator(torch.ones(8, 10))
    >>> y.shape, torch.allclose(operator(operator.adjoint(y)), y, atol=1e-5)
    (torch.Size([20]), True)
    """

    transform, inverse_transform = staticmethod(dct), staticmethod(inverse_dct)


@register
class ScrambledHadamard(Scrambled):
    """As :class:`ScrambledDCT` with entries ±1/√N: the patterns of a single-pixel camera.

    >>> ScrambledHadamard(4, ratio=0.5)(torch.eye(4)).abs().unique()
    tensor([0.5000])
    """

    transform = inverse_transform = staticmethod(hadamard)

    def __init__(self, shape: Shape, ratio: float, seed: int = 0) -> None:
        super().__init__(shape, ratio, seed)
        if self.columns & (self.columns - 1):
            raise InputError(
                f"A Hadamard transform needs lengths that are powers of two, not {self.shape}. "
                "Pad the signal, or use ScrambledDCT."
            )
