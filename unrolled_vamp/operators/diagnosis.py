"""Whether a matrix has the spectrum of one with independent entries, as AMP assumes."""

import math

import torch

from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.lanczos import lanczos
from unrolled_vamp.operators.random.ensembles import Spectrum
from unrolled_vamp.operators.random.lazy import LazyEntries, LazyHaar

_LANCZOS_STEPS = 12  # They give the mean of s⁴ exactly, and the largest s² to about 1%.


def iid_mismatch(matrix: Operator | Spectrum, outliers_only: bool = False) -> str | None:
    """Why its singular values are not those of independent zero-mean entries, or None.

    They are compared with the Marchenko-Pastur law, allowing 5% plus the fluctuations at a finite
    size. Passing proves nothing, but the usual departures are caught. With ``outliers_only``, only
    the largest singular value is tested.
    """
    # A lazy matrix remembers every product, so it is never probed.
    if isinstance(matrix, LazyEntries):
        return None
    rank = len(matrix.singular_values) if isinstance(matrix, Spectrum) else matrix.rank
    if isinstance(matrix, LazyHaar):
        matrix = matrix.singular_spectrum()
    elif isinstance(matrix, Operator):
        matrix = lanczos(matrix, _LANCZOS_STEPS, dtype=torch.float64).spectrum(matrix)
    values, weights, ratio = matrix
    squares = values.square() / (weights @ values.square())
    excess = float(squares.max()) / (1 + 1 / math.sqrt(ratio)) ** 2
    if excess > 1.05 + 4 * rank ** (-2 / 3):  # the scaling of the Tracy-Widom law
        return (
            f"its largest singular value is {math.sqrt(excess):.2g} times what "
            "independent zero-mean entries give"
        )
    spread = float(weights @ squares.square()) / (1 + 1 / ratio)
    if not outliers_only and abs(spread - 1) > 0.05 + 1 / math.sqrt(rank):
        return "its singular values are not spread as those of independent entries are"
    return None
