"""How well y determines the scale of x.

Noiseless signs do not determine it at all, and logistic outcomes that are nearly certain do so only
weakly.
"""

from typing import NamedTuple

from torch import Tensor

from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.operators.base import Problem

# With this much Fisher information the scale is known to about a fifth (1 / √30). With less, a
# correction of the scale is shrunk towards none.
_ENOUGH_INFORMATION = 30.0


class ScaleTest(NamedTuple):
    """The score and Fisher information of log c, for a factor c on x. Each is (*batch, 1)."""

    score: Tensor
    information: Tensor

    @property
    def spread(self) -> Tensor:
        """The Cramér-Rao bound on the NMSE due to the scale. It is infinite for noiseless signs."""
        return 1 / self.information

    @property
    def offset(self) -> Tensor:
        """The NMSE, at most 1, due to an error of scale that y shows beyond two deviations."""
        information = self.information.clamp_min(1e-10)
        return ((self.score / information).square() - 4 / information).clamp(0, 1)

    @property
    def factor(self) -> Tensor:
        """A corrective factor c: one step of Fisher scoring, shrunk where y says little."""
        total = self.information + _ENOUGH_INFORMATION
        return (self.score / total * (self.information / total)).clamp(-0.25, 0.25).exp()


def scale_test(
    likelihood: Likelihood, problem: Problem, belief: Message, *fitted: Tensor
) -> ScaleTest:
    """The score test of c = 1 in z ~ N(c p, c² v), where (p, v) is the ``belief``."""
    operator, (p, v, _) = problem.operator, belief
    noise = operator.per_measurement(problem.noise_variance)
    step, _, complement = likelihood.correct(problem.y, belief, noise, *fitted)
    scores = (((p.conj() * step).real + abs2(step)) / v - complement) * (1 + p.is_complex())
    scores = scores.clamp(-1e12, 1e12)
    if (mask := operator.measured(scores)) is not None:
        scores = scores * mask
    return ScaleTest(operator.sum_measurements(scores), operator.sum_measurements(scores.square()))
