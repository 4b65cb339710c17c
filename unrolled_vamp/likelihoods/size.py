"""What y says of the size of x. Signs say nothing, and outcomes that are all but certain little."""

from typing import NamedTuple

from torch import Tensor

from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.operators.base import Problem

_AMPLE = 30.0  # Fisher information, which then tells the size to within a fifth


class SizeTest(NamedTuple):
    """The score and the Fisher information of log c, were x scaled by c. Each is (*batch, 1)."""

    score: Tensor
    information: Tensor

    @property
    def spread(self) -> Tensor:
        """The least NMSE that y allows in the size alone. Infinite for noiseless signs."""
        return 1 / self.information

    @property
    def offset(self) -> Tensor:
        """The NMSE, up to 1, by which y shows the size to be off beyond chance."""
        information = self.information.clamp_min(1e-10)
        return ((self.score / information).square() - 4 / information).clamp(0, 1)

    @property
    def factor(self) -> Tensor:
        """A bounded step of Fisher's scoring for c, which fades where y says little."""
        total = self.information + _AMPLE
        return (self.score / total * (self.information / total)).clamp(-0.25, 0.25).exp()


def size_test(
    likelihood: Likelihood, problem: Problem, belief: Message, *fitted: Tensor
) -> SizeTest:
    """At c = 1, for z ~ N(c p, c² v) with (p, v) the ``belief``."""
    operator, (p, v, _) = problem.operator, belief
    noise = operator.per_measurement(problem.noise_variance)
    step, _, complement = likelihood.correct(problem.y, belief, noise, *fitted)
    scores = (((p.conj() * step).real + abs2(step)) / v - complement) * (1 + p.is_complex())
    scores = scores.clamp(-1e12, 1e12)
    if (mask := operator.measured(scores)) is not None:
        scores = scores * mask
    return SizeTest(operator.sum_measurements(scores), operator.sum_measurements(scores.square()))
