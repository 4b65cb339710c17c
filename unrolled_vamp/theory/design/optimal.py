"""The least error that any method can reach, from the fixed points of matched state evolution."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.interpolate import Akima1DInterpolator, CubicSpline

from unrolled_vamp.core.checks import check_number
from unrolled_vamp.core.chunks import chunks
from unrolled_vamp.core.errors import InputError, OutsideTheory
from unrolled_vamp.core.messages import resolution
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.convert import as_operator
from unrolled_vamp.operators.matrices.balanced import Balanced
from unrolled_vamp.operators.random.ensembles import Ensemble, Spectrum
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.theory.evolution.matrices import has_complex_signals, matrix_law, mean_square
from unrolled_vamp.theory.evolution.quadrature import noisy_nodes
from unrolled_vamp.theory.evolution.recursion import state_evolution

Array = NDArray[np.float64]
_FINER = 16  # The grid on which fixed points are found has this many points for each computed one.
_LEAST_LOG_ALPHA = -70.0  # A smaller α comes from beyond the quadrature's range, and counts as 0.


class BayesOptimal(NamedTuple):
    """The limits of a problem, for large N. The errors are E|x̂ − x|² per entry."""

    mse: float
    """The least MSE that any method can reach, however long it runs."""
    reached_mse: float
    """The MSE at which VAMP stops, given the true prior. If it is larger, the problem is hard."""
    mutual_information: float
    """Between x and y, in nats for each unknown."""


@torch.no_grad()
def bayes_optimal(
    prior: Prior, matrix: Any, noise_variance: float, *, is_complex: bool = False
) -> BayesOptimal:
    """The Bayes-optimal error for y = A x + N(0, σ²), and the error that VAMP reaches.

    Each fixed point (t₁, t₂) of state evolution has the mutual information

        I = I(X; X + N(0, t₁)) + ½ E log(1 + t₂ S²/σ²) − ½ log(1 + t₂/t₁),

    without the halves on complex data. The one with the least I is optimal, and VAMP stops at the
    one with the largest error. That is proved for Gaussian matrices (Reeves and Pfister 2016), and
    is otherwise the replica prediction (Tulino, Caire, Verdú and Shamai 2013).

    Args:
        matrix: an array, operator, ensemble or :class:`Spectrum`.
        noise_variance: σ². For 0, a variance 240 dB below the power of A x is used.
        is_complex: whether x is complex even though the matrix and the prior are real.

    >>> from unrolled_vamp import BernoulliGaussian, IIDGaussian
    >>> limit = bayes_optimal(BernoulliGaussian(0.4), IIDGaussian(500, 1000), 1e-8)
    >>> f"{limit.mse:.1e}, {limit.reached_mse:.2f}, {limit.mutual_information:.3f}"
    '2.0e-08, 0.13, 4.236'
    """
    matrix = matrix if isinstance(matrix, Spectrum | Ensemble) else as_operator(matrix)
    spectrum, noise = checked_problem(prior, matrix, noise_variance)
    is_complex |= prior.is_complex or has_complex_signals(matrix)
    return limits(prior, is_complex, noise, spectrum, per_decade=8)(spectrum)


def checked_problem(prior: Prior, matrix: Any, noise_variance: float) -> tuple[Spectrum, float]:
    """The spectrum and a noise variance above 0, if the limits are known for this problem."""
    if not isinstance(prior, Prior):
        raise InputError(f"prior must be a Prior, not a {type(prior).__name__}.")
    if not prior.separable or isinstance(matrix, Balanced):
        raise OutsideTheory(
            "The Bayes-optimal error needs independent entries, and columns of one length."
        )
    values, weights, ratio = matrix_law(matrix, solves=True)
    spectrum = Spectrum(values.cpu(), weights.cpu(), ratio)
    power = mean_square(spectrum) / ratio * float(prior.power().detach())
    if not (power > 0 and prior.moments()[1] > 0):
        raise InputError("The matrix is zero or the prior is one value, so y tells nothing.")
    noise = check_number("noise_variance", noise_variance, low=0)
    if isinstance(matrix, Operator) and not matrix.isotropic:
        # These limits hold where state evolution does, and it checks the matrix by simulation.
        state_evolution(VAMP(matrix, prior, noise, balance=False), prior)
    return spectrum, max(noise, resolution(torch.float64) * power)


def limits(
    prior: Prior, is_complex: bool, noise: float, weakest: Spectrum, per_decade: int
) -> Callable[[Spectrum], BayesOptimal]:
    """A function from a spectrum to its :class:`BayesOptimal` limits.

    The prior's integrals are computed once, at ``per_decade`` values of t₁ in each decade, and then
    interpolated. That range of t₁ covers the spectrum ``weakest``, and any other with the same
    E[s²] that carries more information about x.
    """
    prior, half = copy.deepcopy(prior).cpu(), 1.0 if is_complex else 0.5
    # Every fixed point lies between the t₁ that follows t₂ = 0 and the one that follows t₂ = Var x.
    low, high = np.log(_linear_stage(weakest, noise, np.array([0, float(prior.moments()[1])])))
    count = 4 + math.ceil((high - low) / math.log(10) * per_decade)
    knots = np.linspace(low - 0.1, high + 0.1, count)
    table = np.array([_scalar_channel(prior, math.exp(each), is_complex) for each in knots])
    # For a discrete prior α drops abruptly, and a cubic spline would oscillate there.
    log_alpha = Akima1DInterpolator(knots, np.log(table[:, 0].clip(1e-200)), method="makima")
    information = CubicSpline(knots, table[:, 1])

    def denoiser_stage(log_t: Array) -> Array:
        """t₂ = t₁ α / (1 − α) for each log t₁."""
        return np.exp(log_t + log_alpha(log_t)) / -np.expm1(log_alpha(log_t).clip(max=-1e-15))

    grid = np.linspace(knots[0], knots[-1], _FINER * count)
    grid_t2 = denoiser_stage(grid)

    def limit(spectrum: Spectrum) -> BayesOptimal:
        # One iteration changes log t₁ by the drift. Where that turns from positive to negative,
        # there is a stable fixed point.
        drift = np.log(_linear_stage(spectrum, noise, grid_t2)) - grid
        drift[-1] = min(drift[-1], -1e-9)
        stable = np.flatnonzero((drift[:-1] >= 0) & (drift[1:] < 0))
        share = drift[stable] / (drift[stable] - drift[stable + 1])
        log_t = grid[stable] + share * (grid[1] - grid[0])
        t2, gains = denoiser_stage(log_t), spectrum.singular_values.numpy() ** 2 / noise
        through_matrix = np.log1p(t2[:, None] * gains) @ spectrum.weights.numpy()
        nats = information(log_t) + half * (through_matrix - np.log1p(t2 / np.exp(log_t)))
        errors = np.exp(log_t + log_alpha(log_t)) * (log_alpha(log_t) > _LEAST_LOG_ALPHA)
        return BayesOptimal(float(errors[nats.argmin()]), float(errors[-1]), float(nats.min()))

    return limit


def _linear_stage(spectrum: Spectrum, noise: float, t2: Array) -> Array:
    """The variance t₁ that the LMMSE stage passes on, for each input variance t₂."""
    gains, weights = spectrum.singular_values.numpy() ** 2 / noise, spectrum.weights.numpy()
    divergences = 1 / (1 + t2[:, None] * gains)
    return (divergences @ weights) / (divergences @ (weights * gains))


def _scalar_channel(prior: Prior, variance: float, is_complex: bool) -> tuple[float, float]:
    """α = E Var[x | r] / t and I(x; r), for r = x + N(0, t)."""
    t, half = torch.tensor([variance], dtype=torch.float64), 1.0 if is_complex else 0.5
    nodes = noisy_nodes(prior, t, prior, t, is_complex)
    weights, means, variances = prior.components()
    fields = []
    for r in chunks(nodes.value, len(weights)):
        distances = abs2(r[:, None] - means) / (variances + t)
        # I = h(r) − h(noise), so each term is a log density of r plus the noise's entropy.
        logs = weights.log() - half * (torch.log1p(variances / t) + distances - 1)
        spread = prior.posterior(nodes._replace(value=r)).variance
        fields.append(torch.stack([spread / t, -logs.logsumexp(-1)]))
    alpha, nats = nodes.groups.mean(torch.cat(fields, 1)).flatten().tolist()
    return alpha, nats
