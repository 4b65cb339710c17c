"""A matrix reduced to its spectrum, on which an LMMSE stage acts mode by mode."""

import math
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.errors import InputError, OutsideTheory
from unrolled_vamp.core.messages import Correction, Message, resolution
from unrolled_vamp.core.tensors import abs2, to_double
from unrolled_vamp.operators.base import Measurement
from unrolled_vamp.operators.convert import as_operator
from unrolled_vamp.operators.diagnosis import haar_mismatch, iid_mismatch, spectrum_mismatch
from unrolled_vamp.operators.matrices.dense import Dense
from unrolled_vamp.operators.random.ensembles import Ensemble, IIDGaussian, Spectrum
from unrolled_vamp.operators.random.lazy import LazyGaussian, LazyHaar
from unrolled_vamp.operators.spectral import SpectralOperator, wiener_filter
from unrolled_vamp.theory.evolution.quadrature import WeightedNodes

_MANY_MODES = 2048


class StandIn(SpectralOperator):
    """diag(s), with one weighted entry for each value of a spectrum."""

    def __init__(self, spectrum: Spectrum) -> None:
        modes = (len(spectrum.singular_values),)
        super().__init__(spectrum.singular_values, modes, modes)
        self.groups = WeightedNodes(spectrum.weights)
        self.ratio = spectrum.ratio
        self.mean_square = self.groups.mean(spectrum.singular_values.square())

    def energy(self, like: Tensor) -> Tensor:
        return self.mean_square * self.columns

    def solve(self, message: Message, prepared: Tensor, noise_variance: Tensor) -> Correction:
        s = self.singular_values.like(noise_variance)
        variances = message.variance[..., None], noise_variance[..., None]
        per_mode = wiener_filter(s[:, None], *variances, columns=1)
        gains, divergence, complement = (part.squeeze(-1) for part in per_mode)
        step = gains * (prepared - s * message.value)
        return Correction(step, self.groups.mean(divergence), self.groups.mean(complement))

    def impulses(
        self, variance: Tensor, noise_variance: float, power: Tensor
    ) -> tuple[Message, Measurement]:
        """Two inputs for a linear step: a unit error in r on every mode, then a unit noise.

        The step's two outputs are then the factors by which each reaches its own error.
        """
        units = torch.eye(2, dtype=torch.float64, device=power.device)
        error, noise = units.reshape(2, 2, *(1,) * power.ndim).expand(
            2, 2, *power.shape[:-1], self.columns
        )
        floor = power * self.mean_square / self.ratio * resolution(torch.float64)
        measurement = Measurement(self, noise, noise, floor.clamp_min(noise_variance), power)
        return Message(error, variance, self.groups), measurement

    def error_of(
        self, responses: Tensor, error: Tensor, noise_variance: float, others: Tensor | None = None
    ) -> Tensor:
        """The error variance after a linear step with these responses to :meth:`impulses`.

        With another step's responses, and the covariance of the two inputs' errors, it is the
        covariance of the two outputs' errors.
        """
        from_error, from_noise = self.groups.mean(
            responses * (responses if others is None else others)
        )
        return from_error * error + from_noise * noise_variance

    def measured_variance(self, error: Tensor, noise_variance: float, assumed: float) -> Tensor:
        """What :meth:`Operator.error_variance` reads off a message with this true error."""
        residual = (self.mean_square * error + self.ratio * noise_variance).sqrt()
        y = residual.expand(*error.shape[:-1], self.columns)
        measurement = Measurement(self, y, y, torch.full_like(error, self.ratio * assumed), error)
        return self.error_variance(Message(torch.zeros_like(y), error), measurement)

    def product(self, x: Tensor) -> Tensor:
        return self.singular_values.like(x) * x


def vamp_spectrum(matrix: Any) -> Spectrum:
    """The spectrum of a matrix, operator or ensemble, if VAMP's state evolution holds for it."""
    if isinstance(matrix, Spectrum | Ensemble):
        return matrix if isinstance(matrix, Spectrum) else matrix.spectrum()
    operator = as_operator(matrix)
    if not isinstance(operator, SpectralOperator):
        raise OutsideTheory(
            f"State evolution needs singular values, which a {type(operator).__name__} operator "
            "does not give. Pass an ensemble or a Spectrum as the matrix."
        )
    if reason := haar_mismatch(operator):
        raise OutsideTheory(
            f"State evolution needs a matrix with random right singular vectors, but {reason}."
        )
    # A complex measurement of a real signal is two real ones.
    rows = operator.rows * (2 if operator.real_signals and operator.is_complex else 1)
    return Spectrum.of(operator.singular_values.value, rows, operator.columns)


def check_unaligned(matrix: Any, signals: Tensor) -> None:
    """Refuse signals that favour some of a dense matrix's modes more than chance would."""
    if not isinstance(matrix, Dense):
        return
    columns, x = matrix.columns, to_double(signals).to(matrix.device)
    # For a random V each mode's share is χ²/N at its most scattered, when all signals are alike.
    shares = abs2(matrix.analyze(x)).sum(0) / abs2(x).sum() * columns
    seen = len(shares) / columns
    gap, chance = (
        abs(float(shares.sum()) / columns - seen),
        math.sqrt(2 * seen * (1 - seen) / columns),
    )
    if shares.max() > 2 * math.log(len(shares)) + 20 or gap > 5 * chance + 0.01:
        raise OutsideTheory(
            "State evolution needs a matrix that is random with respect to the signals, but these "
            "signals favour some of its singular vectors, as an offset does under a 0/1 matrix."
        )


def has_complex_signals(matrix: Any) -> bool:
    """Whether an operator or ensemble makes the signals complex. A spectrum does not say."""
    return getattr(matrix, "is_complex", False) and not getattr(matrix, "real_signals", False)


def amp_shape(matrix: Any) -> tuple[float, float]:
    """δ = M/N and the mean squared column norm, if AMP's state evolution holds for the matrix."""
    if isinstance(matrix, LazyGaussian):
        return matrix.rows / matrix.columns, 1.0
    if isinstance(matrix, Spectrum | Ensemble | LazyHaar):
        spectrum = vamp_spectrum(matrix)
        reason, ratio = spectrum_mismatch(spectrum), spectrum.ratio
        mean_square = float(StandIn(spectrum).mean_square)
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


def matrix_law(matrix: Any, solves: bool) -> Spectrum:
    """All that VAMP's (``solves``) or AMP's theory needs of a matrix, in a size free of N."""
    if solves:
        return condensed(vamp_spectrum(matrix))
    ratio, mean_square = amp_shape(matrix)
    values, weights, _ = IIDGaussian(max(1, round(ratio * 2**20)), 2**20).spectrum()
    return Spectrum(values * mean_square**0.5, weights, ratio)


def condensed(spectrum: Spectrum) -> Spectrum:
    """The spectrum with its values merged where they agree to 0.1%, if there are many."""
    values, weights, ratio = spectrum
    if len(values) <= _MANY_MODES:
        return spectrum
    _, bins = (values.log() * 1000).round().unique(return_inverse=True)
    shares = weights.new_zeros(int(bins.max()) + 1).index_add(0, bins, weights)
    squares = torch.zeros_like(shares).index_add(0, bins, weights * values.square())
    return Spectrum((squares / shares.clamp_min(1e-300)).sqrt(), shares, ratio)
