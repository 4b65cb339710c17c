"""Colour pictures are recovered as brightness and two far smoother colour differences."""

import dataclasses

import torch
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import TensorLike
from unrolled_vamp.evaluation.result import Assessment
from unrolled_vamp.networks.weights import check_weights
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.transforms.fast import dct, inverse_dct
from unrolled_vamp.tasks.imaging.noise_curve import found_weights


def opponent_colours(values: Tensor, axis: int, inverse: bool = False) -> Tensor:
    """From red, green and blue along an axis to brightness and two colour differences, or back.

    The change of basis is a DCT. It is orthogonal, so it leaves white noise white.
    """
    return (inverse_dct if inverse else dct)(values.movedim(axis, -1)).movedim(-1, axis)


def opponent_problem(
    y: Tensor,
    operator: Operator,
    noise_variance: TensorLike | None,
    weights: TensorLike | None,
    finds_weights: bool,
) -> tuple[Tensor, TensorLike | None, Tensor | None]:
    """y in opponent colours, with its noise variance and weights, which may be found from y."""
    axis = -1 - len(operator.output_shape)
    if y.ndim < -axis or y.shape[axis] != 3:
        raise InputError(f"y must end in {(3, *operator.output_shape)}, not {tuple(y.shape)}.")
    if weights is not None:  # Each opponent colour has about the mean variance of the three.
        weights = 1 / check_weights(weights, y).expand(y.shape).reciprocal().mean(axis, True)
    elif finds_weights:
        found, noise = found_weights(y, is_colour=True)
        if noise.all():
            weights, noise_variance = found.unsqueeze(-3), noise.unsqueeze(-1)
    return opponent_colours(y, axis), noise_variance, weights


def in_rgb(result: Assessment) -> Assessment:
    """The assessment of colour pictures, from that of their three opponent colours.

    The errors of those are independent, so their variances mix by the squares of the transform.
    A faint colour difference can be poor without spoiling a picture, so the brightness is judged.
    """
    axis = result.verdict.ndim - 1
    squares = opponent_colours(torch.eye(3).to(result.variance), -1, inverse=True).square()
    return dataclasses.replace(
        result,
        estimate=opponent_colours(result.estimate, axis, inverse=True),
        variance=(result.variance.movedim(axis, -1) @ squares).movedim(-1, axis),
        predicted_nmse=result.predicted_nmse[..., 0],
        verdict=result.verdict[..., 0],
        noise_variance=result.noise_variance[..., 0],
    )
