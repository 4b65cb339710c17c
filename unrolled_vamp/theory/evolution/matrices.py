"""All that the theory needs of a matrix: its spectrum, once it is seen to be random enough."""

from typing import Any

import torch

from unrolled_vamp.core.errors import InputError, OutsideTheory
from unrolled_vamp.operators.convert import as_operator
from unrolled_vamp.operators.diagnosis import iid_mismatch, spectrum_mismatch
from unrolled_vamp.operators.random.ensembles import Ensemble, Spectrum, marchenko_pastur
from unrolled_vamp.operators.random.lazy import LazyGaussian, LazyHaar

_EXACT_NODES = 2048
_AMP_NODES = 256  # Its layers are polynomials in s², which these integrate exactly.


def matrix_law(matrix: Any, solves: bool, rows_too: bool = False) -> Spectrum:
    """The spectrum for VAMP (``solves``) or for AMP, in a size that is free of N."""
    if solves:
        return condensed(_spectrum(matrix, rows_too), _EXACT_NODES)
    ratio, mean_square = _amp_shape(matrix)
    values, weights, _ = marchenko_pastur(ratio, _AMP_NODES)
    return Spectrum(values * mean_square**0.5, weights, ratio)


def has_complex_signals(matrix: Any) -> bool:
    """Whether an operator or ensemble makes the signals complex. A spectrum does not say."""
    return getattr(matrix, "is_complex", False) and not getattr(matrix, "real_signals", False)


def _spectrum(matrix: Any, rows_too: bool = False) -> Spectrum:
    if isinstance(matrix, Spectrum | Ensemble):
        return matrix if isinstance(matrix, Spectrum) else matrix.spectrum()
    return as_operator(matrix).random_spectrum(rows_too)


def _amp_shape(matrix: Any) -> tuple[float, float]:
    """δ = M/N and the mean squared column norm, if AMP's state evolution holds for the matrix."""
    if isinstance(matrix, LazyGaussian):
        return matrix.rows / matrix.columns, 1.0
    if isinstance(matrix, Spectrum | Ensemble | LazyHaar):
        spectrum = _spectrum(matrix)
        reason, ratio = spectrum_mismatch(spectrum), spectrum.ratio
        mean_square = float(spectrum.weights @ spectrum.singular_values.square())
    else:
        operator = as_operator(matrix, False)
        if operator.batch_shape:
            raise InputError("State evolution takes one matrix or an ensemble, not a batch.")
        if operator.real_signals and operator.is_complex:
            raise OutsideTheory(
                "AMP's state evolution does not cover real signals under a complex A."
            )
        reason, ratio = iid_mismatch(operator), operator.rows / operator.columns
        mean_square = float(operator.energy(torch.zeros(1, dtype=torch.float64))) / operator.columns
    if reason:
        raise OutsideTheory(
            f"AMP's state evolution needs a matrix with independent entries, but {reason}. "
            "VAMP's holds for any spectrum."
        )
    return ratio, mean_square


def condensed(spectrum: Spectrum, nodes: int) -> Spectrum:
    """The spectrum with its values merged in bins of equal width in their logarithm."""
    values, weights, ratio = spectrum
    if len(values) <= nodes:
        return spectrum
    logs = values.log()
    span = logs[values > 0].max() - logs[values > 0].min()
    _, bins = (logs * (nodes / span.clamp_min(1e-3))).round().unique(return_inverse=True)
    shares = weights.new_zeros(int(bins.max()) + 1).index_add(0, bins, weights)
    squares = torch.zeros_like(shares).index_add(0, bins, weights * values.square())
    return Spectrum((squares / shares.clamp_min(1e-300)).sqrt(), shares, ratio)
