"""A fan beam's rays, interpolated between close parallel views."""

import math

import numpy as np
import scipy.sparse

from unrolled_vamp.core.checks import check_positive
from unrolled_vamp.core.errors import InputError


def parallel_rays(
    radians: np.ndarray, offsets: np.ndarray, distance: float, radius: float, period: int
) -> tuple[np.ndarray, scipy.sparse.csr_array]:
    """The angles of parallel views, and the matrix that interpolates the fan's rays from them.

    In the view at the angle β, the ray to the detector at u = ``offsets`` from the axis has the
    slope γ = arctan(u/d). It is the parallel ray at the angle β − γ that passes the axis at
    d sin γ. The parallel views have two samples a pixel over their ``period``, with the axis at 0.
    From one view to the next, no pixel within ``radius`` of the axis moves by more than a pixel.
    """
    if check_positive("source_distance", distance) <= radius / math.sqrt(2):
        raise InputError(
            f"source_distance is {distance:g}, which puts the source inside the picture. Give it "
            "in pixels: the distance from the source to the detector, over a detector's width."
        )
    slopes, half_turn = np.arctan(offsets / distance), math.ceil(math.pi * radius) + 4
    views, view_weights = _cubic((radians[:, None] - slopes) * (half_turn / math.pi))
    samples, sample_weights = _cubic(2 * distance * np.sin(slopes))
    # Half a turn later a parallel view is its own mirror image, so half a turn of them suffices.
    half_turns, views = np.divmod(views, half_turn)
    samples = (1 - half_turns % 2 * 2)[..., None] * samples[:, None] % (2 * period)
    needed, views = np.unique(views, return_inverse=True)
    columns = views[..., None] * (2 * period) + samples
    values = (view_weights[..., None] * sample_weights[:, None]).astype(np.float32)
    rows = np.arange(values.size) // 16
    size = (len(radians) * len(offsets), len(needed) * 2 * period)
    matrix = scipy.sparse.csr_array((values.ravel(), (rows, columns.ravel())), size)
    return needed * (math.pi / half_turn), matrix


def _cubic(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The four whole numbers about each position, and their weights in Keys's cubic convolution."""
    places = np.floor(positions).astype(int)[..., None] + np.arange(-1, 3)
    gaps = abs(places - positions[..., None])
    near, far = (1.5 * gaps - 2.5) * gaps**2 + 1, -0.5 * (gaps - 1) * (gaps - 2) ** 2
    return places, np.where(gaps < 1, near, far)
