"""What the squared entries |A|² of a matrix say about the form of AMP that it needs."""

import math

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import abs2, chirp
from unrolled_vamp.operators.base import Operator

_POWER_STEPS = 8  # A pattern that stands well above chance is found in a few steps.
FEWEST_ENTRIES = 30
"""With fewer Gaussian non-zeros a column, AMP needs damping and strays from state evolution.

``benchmarks/uneven_matrices.py`` measures both on either side of this number.
"""


class _AnySignal(torch.autograd.Function):
    """Whether any flag is set. Under ``torch.vmap`` that is one answer for the whole batch."""

    @staticmethod
    def forward(flags: Tensor) -> Tensor:
        return flags.any()

    @staticmethod
    def setup_context(*_: object, **__: object) -> None:
        """Flags have no gradient, so there is nothing to keep."""

    @staticmethod
    def vmap(_: object, __: object, *flags: Tensor) -> tuple[Tensor, None]:
        return _AnySignal.apply(*flags), None


@torch.inference_mode(False)  # What is kept must also serve a later call that needs gradients.
def uneven_squares(operator: Operator) -> Operator | None:
    """|A|², if the operator knows its entries and they are uneven. No checkpoint will hold it.

    This reads values on any device, and breaks the graph of a compiled call. A guess in place of
    that would make AMP's result depend on where and how it runs.
    """
    squares = None if operator.device.type == "meta" else operator.entrywise(abs2)
    if squares is None or not _AnySignal.apply(is_uneven(squares)):
        return None
    squares.is_thin = bool(_AnySignal.apply(entries_per_column(squares) < FEWEST_ENTRIES))
    for module in squares.modules():
        for name, buffer in module.named_buffers(recurse=False):
            module.register_buffer(name, buffer, persistent=False)
    return squares


def keep_squares(operator: Operator, *_: object) -> None:
    """Work out what ``operator.squared()`` returns: at first, and after new entries are loaded."""
    operator._squares = uneven_squares(operator)


@torch.no_grad()
def is_uneven(squares: Operator) -> Tensor:
    """Whether |A|² is further from flat than it is for a Gaussian matrix: (*batch_shape, 1).

    Textbook AMP replaces S = |A|² by its mean m. The spectral norm of S/m − 1 bounds what that does
    to a variance, and it grows with uneven rows or columns, with blocks, and with sparsity. For a
    Gaussian matrix the entries of S/m − 1 have the variance 2, so the norm is about √2 (√M + √N).
    The largest entry can add to that, and is below 2 log(1000 M N) in 999 of 1000 matrices.
    """
    vector = chirp(squares.input_shape, squares.device)
    mask, columns = squares.measured(vector), squares.columns
    rows = torch.as_tensor(squares.measurement_count(vector))
    mean = squares.sum_measurements(squares.product(torch.ones_like(vector))) / (rows * columns)
    for _ in range(_POWER_STEPS):
        vector = vector / squares.per_signal(columns * squares.signal_mean(vector.square())).sqrt()
        flat = squares.per_measurement(columns * squares.signal_mean(vector))
        image = squares.product(vector) / squares.per_measurement(mean) - flat
        image = image if mask is None else image * mask
        flat = squares.per_signal(squares.sum_measurements(image))
        vector = squares.adjoint_product(image) / squares.per_signal(mean) - flat
    chance = (2 * rows).sqrt() + math.sqrt(2 * columns) + 2 * (1000.0 * rows * columns).log()
    return squares.sum_measurements(image.square()) > chance**2


@torch.no_grad()
def entries_per_column(squares: Operator) -> Tensor:
    """The number d of Gaussian non-zeros that would share a column's energy as unequally.

    The squares of their shares sum to 3/(d + 2) on average. Rows are first scaled to one length,
    since AMP weighs them so.
    """
    fourth_powers = squares.entrywise(abs2)
    assert fourth_powers is not None
    ones = torch.ones(squares.input_shape, dtype=torch.float64, device=squares.device)
    scales = _inverse(squares.product(ones))
    inverse_totals = _inverse(squares.adjoint_product(scales))
    shares = fourth_powers.adjoint_product(scales.square()) * inverse_totals.square()
    return 3 * squares.signal_mean(shares.sign()) / squares.signal_mean(shares) - 2


def _inverse(sums: Tensor) -> Tensor:
    return sums.reciprocal().where(sums > 0, 0)
