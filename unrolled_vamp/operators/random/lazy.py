"""Random matrices that are never formed, but have exactly the right distribution.

The k-th product takes O(N k) time and O(N) more memory, so a matrix suits one run or a few signals.
Which matrix a seed gives depends on the order of the products. Repeating a product gives the same
result.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from unrolled_vamp.core.checks import check_count, check_detached, check_nonzero, check_vector
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Correction, Message
from unrolled_vamp.core.tensors import TensorLike
from unrolled_vamp.operators.random.conditioning import (
    MEMORY_LIMIT,
    HaarMatrix,
    LazyMatrix,
)
from unrolled_vamp.operators.random.ensembles import Spectrum
from unrolled_vamp.operators.spectral import SpectralOperator


class LazyHaar(SpectralOperator):
    """A = U diag(s) Vᴴ with U and V uniformly random, drawn product by product.

    Args:
        singular_values: s, shaped (R,).
        columns: N.
        rows: M, if it is more than R.
        matrices: the number of independent matrices, one for each signal of the last batch axis.
        memory_limit: the bytes that U, and V, may hold.

    >>> operator = LazyHaar(torch.ones(2**15), columns=2**16, seed=0)
    >>> y = torch.ones(2**15)
    >>> torch.allclose(operator(operator.adjoint(y)), y, atol=1e-4)
    True
    """

    isotropic = True

    def __init__(
        self,
        singular_values: TensorLike,
        columns: int,
        seed: int = 0,
        *,
        rows: int | None = None,
        is_complex: bool = False,
        matrices: int = 1,
        memory_limit: float = MEMORY_LIMIT,
    ) -> None:
        values = check_vector(
            "singular_values", check_detached("singular_values", singular_values), 0
        )
        rows = check_count("rows", len(values) if rows is None else rows)
        columns = check_count("columns", columns)
        if len(values) > min(rows, columns):
            raise InputError(
                f"A {rows} x {columns} matrix cannot have {len(values)} singular_values."
            )
        super().__init__(check_nonzero("singular_values", values), (columns,), (rows,))
        self.is_complex = is_complex
        options = seed, matrices, is_complex, memory_limit
        self.left = HaarMatrix(rows, *options, 0)  # U and V have separate random streams.
        self.right = HaarMatrix(columns, *options, 1)

    def analyze(self, x: Tensor) -> Tensor:
        return self.right.adjoint_product(x)[..., : self.rank]

    def synthesize(self, coefficients: Tensor) -> Tensor:
        return self.right.product(pad(coefficients, (0, self.columns - self.rank)))

    def rotate(self, y: Tensor) -> Tensor:
        return self.left.adjoint_product(y)[..., : self.rank]

    def unrotate(self, coefficients: Tensor) -> Tensor:
        return self.left.product(pad(coefficients, (0, self.rows - self.rank)))


class LazyEntries(LazyMatrix):
    """A matrix of independent Gaussian entries, which has products but no solve."""

    def energy(self, like: Tensor) -> Tensor:
        """E‖A‖_F², from which ‖A‖_F² differs by a relative √(2/MN)."""
        return like.real.new_full((1,), self.columns)

    def solve(self, message: Message, prepared: Tensor, noise_variance: Tensor) -> Correction:
        raise InputError(
            f"{type(self).__name__} has no singular values, so it serves AMP and not VAMP. For "
            "VAMP use LazyHaar(spectrum_quantiles(IIDGaussian(M, N).spectrum(), N), N)."
        )


class LazyGaussian(LazyEntries):
    """An M×N matrix of independent N(0, 1/M) entries, drawn product by product.

    The options are those of :class:`LazyHaar`.

    >>> operator = LazyGaussian(2**15, 2**16, seed=0)
    >>> round(float(operator(torch.ones(2**16)).var()), 1)
    2.0
    """

    def __init__(
        self,
        rows: int,
        columns: int,
        seed: int = 0,
        *,
        is_complex: bool = False,
        matrices: int = 1,
        memory_limit: float = MEMORY_LIMIT,
    ) -> None:
        super().__init__((rows, columns), seed, matrices, is_complex, memory_limit)

    def draw_image(self, direction: Tensor, adjoint: bool) -> Tensor:
        """Given Aᴴ cⱼ = dⱼ, A a is Σ cⱼ (dⱼᴴ a) plus fresh noise orthogonal to the cⱼ."""
        seen, seen_images = self.known[not adjoint]
        noise = self._normal(seen.length, direction.device) / math.sqrt(self.rows)
        return noise + seen.combine(seen_images.coordinates(direction) - seen.coordinates(noise))


class LazyGOE(LazyEntries):
    """A symmetric N×N matrix of variance 1/N, and 2/N on the diagonal, drawn product by product.

    The options are those of :class:`LazyHaar`.

    >>> operator, x = LazyGOE(2**16, seed=0), torch.ones(2**16)
    >>> torch.allclose(operator(x), operator.adjoint(x), atol=1e-5)
    True
    """

    def __init__(
        self, size: int, seed: int = 0, *, matrices: int = 1, memory_limit: float = MEMORY_LIMIT
    ) -> None:
        size = check_count("size", size)
        super().__init__((size, size), seed, matrices, False, memory_limit)
        self.known[True] = self.known[False]  # The matrix is its own adjoint.

    def energy(self, like: Tensor) -> Tensor:
        return super().energy(like) + 1  # The diagonal has twice the variance.

    def draw_image(self, direction: Tensor, adjoint: bool) -> Tensor:
        """Given W aᵢ = bᵢ, W a is Σ aᵢ (bᵢᵀ a) plus fresh noise, of double variance along a."""
        directions, images = self.known[adjoint]
        noise = self._normal(self.rows, direction.device) / math.sqrt(self.rows)
        noise = noise + (math.sqrt(2) - 1) * (noise @ direction.mT) * direction
        return noise + directions.combine(
            images.coordinates(direction) - directions.coordinates(noise)
        )


def spectrum_quantiles(spectrum: Spectrum, columns: int) -> Tensor:
    """The non-zero singular values, largest first, of a matrix of any width with this spectrum.

    >>> spectrum_quantiles(Spectrum.of(torch.tensor([2.0, 1.0]), 2, 4), columns=8).tolist()
    [2.0, 2.0, 1.0, 1.0]
    """
    values, order = spectrum.singular_values.detach().cpu().sort(descending=True)
    shares = spectrum.weights.cpu()[order].cumsum(0)
    count = min(columns, max(1, round(spectrum.ratio * columns)))
    positions = (torch.arange(count, dtype=shares.dtype) + 0.5) / columns
    quantiles = values[torch.searchsorted(shares, positions).clamp_max(len(values) - 1)]
    return quantiles[quantiles > 0]
