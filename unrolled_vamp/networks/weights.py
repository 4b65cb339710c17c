"""A weight for each measurement: yᵢ has the noise variance σ²/wᵢ, and is missing where wᵢ = 0."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_detached
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.shapes import broadcasts_to
from unrolled_vamp.core.tensors import TensorLike, abs2, is_eager_on_cpu, real_dtype
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.matrices.randomness import has_uneven_columns
from unrolled_vamp.operators.product import formed, stored_matrix, with_gains

# Under learned matrices, a weight counts in full from this share of the median on.
_FULL_WEIGHT = 0.1


def check_weights(weights: TensorLike, y: Tensor) -> Tensor:
    """Weights that broadcast against y, in its precision and on its device."""
    weights = check_detached("weights", weights)
    # Reading a value on a GPU would stall it; there a bad weight makes its signal's estimate NaN.
    is_readable = is_eager_on_cpu(weights)
    if weights.is_complex() or (is_readable and not (weights.isfinite() & (weights >= 0)).all()):
        raise InputError(
            "weights must be real, finite and at least 0. A missing measurement has the weight 0."
        )
    if not broadcasts_to(weights.shape, y.shape):
        raise InputError(
            f"weights has shape {tuple(weights.shape)}, which does not broadcast against y's "
            f"{tuple(y.shape)}."
        )
    return weights.detach().to(y.device, real_dtype(y))


def warn_if_per_measurement(noise_variance: Any, y: Tensor, operator: Operator) -> None:
    """Warn of M noise variances for M signals, which may be meant for the M measurements."""
    if isinstance(noise_variance, int | float | None) or operator.batch_shape:
        return
    if len(operator.output_shape) == 1 < y.shape[-1] and y.shape == 2 * np.shape(noise_variance):
        warnings.warn(
            "noise_variance is read as one variance for each signal, as the shape (count, 1) "
            "would say. For a variance v of each measurement, pass noise_variance=1 and "
            "weights=1 / v.",
            stacklevel=3,
        )


def with_missing(y: Tensor, weights: TensorLike | None) -> tuple[Tensor, Tensor | None]:
    """y and its weights, both with 0 wherever y is NaN. Weights that were None may stay so."""
    weights, is_nan = None if weights is None else check_weights(weights, y), y.isnan()
    if is_nan.any():
        weights = (~is_nan).to(real_dtype(y)) * (1 if weights is None else weights)
    return y if weights is None else y.where(weights != 0, 0), weights


def is_unmeasured(weights: Tensor, operator: Operator) -> Tensor:
    """Which signals have no measurement left, shaped (*batch, 1). Weights are shaped as y."""
    return operator.sum_measurements(operator.check_measurements(weights)) == 0


def capped_weights(weights: Tensor, operator: Operator) -> Tensor:
    """The weights under which LAMP and LISTA run: 1, unless far below the signal's median.

    Their matrices were trained for rows of one length, and diverge if a few rows outweigh the rest.
    They do bear rows that are faint or missing.
    """
    measured = weights.where(weights > 0, torch.nan).flatten(-len(operator.output_shape))
    median = operator.per_measurement(measured.nanmedian(-1, True).values)
    return (weights / (_FULL_WEIGHT * median)).clamp_max(1).nan_to_num()


def whitened(
    y: Tensor, operator: Operator, weights: Tensor, likelihood: Likelihood | None, keeps_rows: bool
) -> tuple[Tensor, Operator]:
    """√w · y and Diagonal(√w) @ A: the same problem, with one noise variance for all of y.

    Under a matrix, weights that all signals share give a new matrix, and its rows with the weight 0
    are dropped from it and from y. That reads them, so it is done only on a CPU, and never for a
    network that ``keeps_rows``.
    """
    axes = len(operator.output_shape)
    y, weights = y.where(weights != 0, 0), _least_batch(weights, axes)
    # A signal without measurements gets those of x = 0, which keeps its run finite.
    full = weights.expand(
        torch.broadcast_shapes(weights.shape, operator.batch_shape + operator.output_shape)
    )
    is_empty = operator.per_measurement(is_unmeasured(full, operator))
    gains = weights.where(~is_empty, 1).sqrt()
    y = gains * y if likelihood is None else likelihood.with_gains(y, gains)
    may_form = gains.ndim == 1 and is_eager_on_cpu(gains) and not keeps_rows
    if may_form and (matrix := stored_matrix(operator)) is not None:
        gains = gains.expand(operator.output_shape)
        kept = gains != 0
        return y[..., kept], formed(gains[kept, None] * matrix[kept], operator)
    return y, with_gains(gains, operator)


def _least_batch(weights: Tensor, axes: int) -> Tensor:
    """The weights without the leading batch axes along which they do not change."""
    while weights.ndim > axes and len(weights):
        is_shared = len(weights) == 1 or weights.stride(0) == 0
        if not (is_shared or (is_eager_on_cpu(weights) and (weights == weights[0]).all())):
            break
        weights = weights[0]
    return weights


def row_gains(matrix: Tensor) -> Tensor | None:
    """The gains that give all rows one length, or None if they have that to within chance.

    Their mean square is 1, so that the noise variance stays the same on average.
    """
    if not has_uneven_columns(matrix.mH):
        return None
    squares = abs2(matrix).sum(1)
    gains = squares.rsqrt().where(squares > 0, 0)
    return gains / gains.square().mean().sqrt()


def with_even_rows(y: Tensor, operator: Operator) -> tuple[Tensor, Operator]:
    """y and a matrix, both scaled by its :func:`row_gains`, if it has any."""
    matrix = stored_matrix(operator) if is_eager_on_cpu(y) else None
    if matrix is None or (gains := row_gains(matrix)) is None:
        return y, operator
    return y * gains.to(y.real), formed(gains.unsqueeze(1) * matrix, operator)
