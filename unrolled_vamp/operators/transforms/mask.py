"""Missing samples."""

from torch import Tensor

from unrolled_vamp.core.registry import register
from unrolled_vamp.core.shapes import check_mask
from unrolled_vamp.core.tensors import TensorLike
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.operators.spectral import SpectralOperator


@register
class Mask(SpectralOperator):
    """y = mask · x. x and y are (*batch, *mask.shape); what y holds off the mask is ignored.

    >>> import torch
    >>> Mask([True, False, True])(torch.tensor([1.0, 2.0, 3.0]))
    tensor([1., 0., 3.])
    """

    has_orthonormal_rows = True

    def __init__(self, mask: TensorLike) -> None:
        values = check_mask(mask)
        super().__init__(values.flatten(), tuple(values.shape), tuple(values.shape))
        self.mask = FixedArray(values)
        self.rows = int(values.count_nonzero())

    def measured(self, like: Tensor) -> Tensor:
        return self.mask.like(like)

    def analyze(self, x: Tensor) -> Tensor:
        return x.flatten(-len(self.input_shape))

    def synthesize(self, coefficients: Tensor) -> Tensor:
        return coefficients.unflatten(-1, self.input_shape)

    def rotate(self, y: Tensor) -> Tensor:
        return self.analyze(y)

    def unrotate(self, coefficients: Tensor) -> Tensor:
        return self.synthesize(coefficients)
