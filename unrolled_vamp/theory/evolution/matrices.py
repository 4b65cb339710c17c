"""The spectrum of a matrix, which is all of it that the theory uses."""

from typing import Any

import torch

from unrolled_vamp.core.errors import OutsideTheory
from unrolled_vamp.networks.amp import AMP
from unrolled_vamp.networks.base import Network
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.convert import as_operator
from unrolled_vamp.operators.diagnosis import iid_mismatch
from unrolled_vamp.operators.random.ensembles import Ensemble, Spectrum, marchenko_pastur
from unrolled_vamp.operators.random.lazy import LazyGaussian, LazyHaar

_VAMP_NODES = 2048  # Longer spectra are binned. At a condition number of 1e4, a bin is 0.5% wide.
_AMP_NODES = 256  # AMP's layers are polynomials in s², which these nodes integrate exactly.


def matrix_law(matrix: Any, solves: bool) -> Spectrum:
    """The matrix's spectrum, on a number of nodes that does not grow with N.

    Args:
        solves: True for VAMP, which takes any spectrum. False for AMP, which needs that of a matrix
            with independent entries.

    Raises:
        OutsideTheory: for a batch of matrices, or if the singular values do not suit AMP.
    """
    if not isinstance(matrix, Spectrum | Ensemble):
        matrix = as_operator(matrix, solves)
        if matrix.batch_shape:
            raise OutsideTheory("State evolution takes one matrix or an ensemble, not a batch.")
    if solves:
        return condensed(_spectrum(matrix), _VAMP_NODES)
    ratio, column_energy = _amp_shape(matrix)
    values, weights, _ = marchenko_pastur(ratio, _AMP_NODES)
    return Spectrum(values * column_energy**0.5, weights, ratio)


def variance_profile(net: Network, matrix: Any) -> Operator | None:
    """|A|², if the network is AMP with a variance for each entry under this matrix."""
    return net.squares_of(matrix) if isinstance(net, AMP) and isinstance(matrix, Operator) else None


def has_complex_signals(matrix: Any) -> bool:
    """Whether an operator or an ensemble makes the signals complex. It is False for a spectrum."""
    return getattr(matrix, "is_complex", False) and not getattr(matrix, "real_signals", False)


def mean_square(spectrum: Spectrum) -> float:
    """E[s²], which equals the mean squared norm of the matrix's columns."""
    return float(spectrum.weights @ spectrum.singular_values.square())


def _spectrum(matrix: Any) -> Spectrum:
    if isinstance(matrix, Spectrum | Ensemble):
        return matrix if isinstance(matrix, Spectrum) else matrix.spectrum()
    return matrix.singular_spectrum()


def _amp_shape(matrix: Any) -> tuple[float, float]:
    """δ = M/N and the mean squared column norm, if AMP's state evolution holds for the matrix."""
    if isinstance(matrix, LazyGaussian):
        return matrix.rows / matrix.columns, 1.0
    if isinstance(matrix, Spectrum | Ensemble | LazyHaar):
        spectrum = _spectrum(matrix)
        reason, ratio, energy = iid_mismatch(spectrum), spectrum.ratio, mean_square(spectrum)
    elif matrix.real_signals and matrix.is_complex:
        raise OutsideTheory("AMP's state evolution does not cover real signals under a complex A.")
    else:
        reason, ratio = iid_mismatch(matrix), matrix.rows / matrix.columns
        energy = float(matrix.energy(torch.zeros(1, dtype=torch.float64))) / matrix.columns
    if reason:
        raise OutsideTheory(
            f"AMP's state evolution needs a matrix with independent entries, but {reason}. "
            "VAMP's holds for any spectrum."
        )
    return ratio, energy


def condensed(spectrum: Spectrum, nodes: int) -> Spectrum:
    """The spectrum on about ``nodes`` bins of equal width in log s. E[s²] stays the same."""
    values, weights, ratio = spectrum
    if len(values) <= nodes:
        return spectrum
    logs = values.log()
    span = logs[values > 0].max() - logs[values > 0].min()
    _, bins = (logs * (nodes / span.clamp_min(1e-3))).round().unique(return_inverse=True)
    shares = weights.new_zeros(int(bins.max()) + 1).index_add(0, bins, weights)
    squares = torch.zeros_like(shares).index_add(0, bins, weights * values.square())
    return Spectrum((squares / shares.clamp_min(1e-300)).sqrt(), shares, ratio)
