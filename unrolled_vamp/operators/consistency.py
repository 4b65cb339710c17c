"""Agreement with the measured samples, for any operator."""

from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_count
from unrolled_vamp.core.tensors import TensorLike, as_tensor, full_precision
from unrolled_vamp.operators.conjugate_gradients import ridge_regression
from unrolled_vamp.operators.convert import as_operator


def keep_measured(x: TensorLike, y: TensorLike, operator: Any, steps: int = 3) -> Tensor:
    """The estimate x, changed as little as possible so that A x agrees with y, noise included.

    This is for a result that must show what was measured, or that is compared with a reference
    that holds the same noise. Against the truth it is usually worse than x.

    It takes ``steps`` of conjugate gradients on ‖y − A x‖². One is exact under a mask, Fourier
    samples or any other orthonormal rows. Under other operators the first steps fit what A measures
    strongly, and later ones amplify the noise more and more.

    >>> keep_measured([1.0, 1.0], [3.0], [[1.0, 0.0]]).tolist()
    [3.0, 1.0]
    """
    operator, x = as_operator(operator, False), as_tensor(x, "x")
    residual = operator.check_measurements(y) - operator(x)
    ridge = torch.zeros_like(operator.sum_measurements(residual.real))
    with full_precision(x):
        products = operator.product, operator.adjoint_product
        return x + ridge_regression(*products, residual, ridge, check_count("steps", steps))[0]
