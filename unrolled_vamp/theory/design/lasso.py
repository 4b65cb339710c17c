"""The LASSO's risk for a large Gaussian matrix (Bayati and Montanari 2012).

The LASSO minimizes ½‖y − A x‖² + λ‖x‖₁, and A has entries of variance 1/M. Its solution is the
fixed point of AMP with a soft threshold a √τ, for the a that these functions relate to λ.
"""

import math
from typing import Any

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtr
from torch import Tensor

from unrolled_vamp.core.checks import check_number, check_positive
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import TensorLike, as_tensor, full_precision
from unrolled_vamp.networks.baselines.lasso import violation
from unrolled_vamp.operators.convert import as_operator
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.theory.evolution.noise import Noise, noise_power


def lasso_risk(prior: Prior, ratio: float, noise_variance: Noise, penalty: float) -> float:
    """The MSE of the LASSO's solution, at ``ratio`` δ = M/N and ``penalty`` λ.

    >>> from unrolled_vamp import BernoulliGaussian
    >>> round(lasso_risk(BernoulliGaussian(0.1), 0.5, noise_variance=0.01, penalty=0.11811), 6)
    0.007057
    """
    problem = _SoftThresholdEvolution(prior, ratio, noise_variance)
    return problem.fixed_point(problem.threshold(penalty))[0]


def lasso_threshold(prior: Prior, ratio: float, noise_variance: Noise, penalty: float) -> float:
    """The threshold a at which ``AMP(A, SoftThreshold(a))`` solves the LASSO for ``penalty``.

    >>> from unrolled_vamp import BernoulliGaussian
    >>> round(lasso_threshold(BernoulliGaussian(0.1), 0.5, 0.01, penalty=0.11811), 2)
    1.4
    """
    return _SoftThresholdEvolution(prior, ratio, noise_variance).threshold(penalty)


def lasso_penalty(prior: Prior, ratio: float, noise_variance: Noise, threshold: float) -> float:
    """The inverse of :func:`lasso_threshold`: λ = a √τ (1 − P(|X + √τ Z| > a √τ)/δ).

    >>> from unrolled_vamp import BernoulliGaussian
    >>> round(lasso_penalty(BernoulliGaussian(0.1), 0.5, 2e-5, threshold=1.1402), 3)
    0.003
    """
    problem = _SoftThresholdEvolution(prior, ratio, noise_variance)
    penalty = problem.fixed_point(check_number("threshold", threshold, low=0))[1]
    if penalty < 0:
        raise InputError(
            f"A threshold of {threshold:g} keeps more entries than there are measurements, so no "
            "penalty matches it. Raise it."
        )
    return penalty


def lasso_violation(operator: Any, y: TensorLike, estimate: TensorLike, penalty: float) -> Tensor:
    """How far each estimate is from solving the LASSO, shaped (*batch,): 0 at the solution.

    It is the largest distance of an entry of Aᴴ(y − A x)/λ from the subgradient of |x|.

    >>> lasso_violation(np.eye(2), [0.5, 3.0], [[0.0, 2.0], [0.0, 1.5]], penalty=1.0).tolist()
    [0.0, 0.5]
    """
    operator, x = as_operator(operator, False), as_tensor(estimate, "estimate")
    with full_precision(x):
        return violation(
            operator, operator.check_measurements(y), x, check_positive("penalty", penalty)
        )


class _SoftThresholdEvolution:
    """The state evolution of AMP with a soft threshold, in closed form for a Gaussian mixture."""

    def __init__(self, prior: Prior, ratio: float, noise: Noise) -> None:
        if not isinstance(prior, Prior) or prior.is_complex or prior.entry_shape:
            raise InputError(
                "The LASSO's theory needs a real prior, with one set of parameters for all entries."
            )
        self.weights, self.means, self.variances = (
            field.detach().cpu().numpy() for field in prior.components()
        )
        self.ratio, self.noise = check_positive("ratio", ratio), noise_power(noise)
        self.scale = check_positive("The power of y", float(prior.power().detach()) + self.noise)

    def denoise(self, threshold: float, variance: float) -> tuple[float, float]:
        """The soft threshold's MSE at r = x + N(0, τ), and the share of entries that it keeps.

        By Stein's lemma, the MSE is E[(r − x̂)²] + τ (2 P(x̂ ≠ 0) − 1).
        """
        edge, mean = threshold * math.sqrt(variance), self.means
        deviation = np.sqrt(self.variances + variance)
        ends = (np.array([[-edge], [edge]]) - mean) / deviation
        lower, upper = np.exp(-(ends**2) / 2) / math.sqrt(2 * math.pi)
        kept = ndtr(ends[0]) + ndtr(-ends[1])
        removed = edge**2 * kept + (mean**2 + deviation**2) * (ndtr(ends[1]) - ndtr(ends[0]))
        removed += deviation * ((mean - edge) * lower - (mean + edge) * upper)
        share = float(self.weights @ kept)
        return max(float(self.weights @ removed) + variance * (2 * share - 1), 0.0), share

    def fixed_point(self, threshold: float) -> tuple[float, float]:
        """The MSE and the penalty at the fixed point τ = σ² + MSE/δ.

        If the recursion diverges, the MSE is infinite and the penalty is negative.
        """

        def growth(log_variance: float) -> float:
            variance = math.exp(log_variance)
            return (self.noise + self.denoise(threshold, variance)[0] / self.ratio) / variance - 1

        # Below this range τ counts as zero, and above it the recursion counts as diverged.
        low, high = math.log(self.scale * 1e-13), math.log(self.scale * 1e10 / self.ratio)
        if growth(high) >= 0:
            return math.inf, -math.exp(high / 2)
        if growth(low) <= 0:
            return 0.0, 0.0
        variance = math.exp(brentq(growth, low, high, xtol=1e-13))
        mse, kept = self.denoise(threshold, variance)
        return mse, threshold * math.sqrt(variance) * (1 - kept / self.ratio)

    def threshold(self, penalty: float) -> float:
        """The threshold whose fixed point has this penalty. The penalty grows with it."""
        penalty, high = check_positive("penalty", penalty, high=1e100), 2.0
        while self.fixed_point(high)[1] < penalty:
            high *= 2
        return float(brentq(lambda a: self.fixed_point(a)[1] - penalty, 0, high, xtol=1e-13))
