"""What the state evolution of a general recursion returns."""

from typing import NamedTuple

from torch import Tensor

from unrolled_vamp.theory.evolution.gaussian_process import second_moments
from unrolled_vamp.theory.evolution.innovations import innovation_variances, stopping_depth


class GaussianLimit(NamedTuple):
    """The joint law of one sequence of iterates as N grows: Gaussian with mean zero."""

    samples: Tensor
    """(depth, draws, N), entry for entry beside the side information: average any loss on them."""

    @property
    def covariance(self) -> Tensor:
        """(depth, depth), across iterations."""
        return second_moments(self.samples)

    @property
    def innovations(self) -> Tensor:
        """(depth,): the variance of each iterate given the earlier ones."""
        return innovation_variances(self.covariance)

    def stopping_depth(self, tolerance: float) -> int | None:
        """The first iteration whose variance or innovation is below ``tolerance``, if any."""
        return stopping_depth(self.covariance, tolerance=tolerance)


class Iterates(NamedTuple):
    """The two sequences of a two-sided recursion, each (depth, *batch, length)."""

    p: Tensor
    q: Tensor


class GaussianLimits(NamedTuple):
    """The laws of the two sequences of a two-sided recursion, which are independent."""

    p: GaussianLimit
    q: GaussianLimit

    def stopping_depth(self, tolerance: float) -> int | None:
        """The first iteration at which the stopping rule fires on either side, if any."""
        return stopping_depth(self.p.covariance, self.q.covariance, tolerance=tolerance)
