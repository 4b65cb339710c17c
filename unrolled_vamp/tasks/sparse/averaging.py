"""AMP for matrices with only a few non-zeros in a column, under which it never comes to rest."""

import torch

from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.layers.amp import AMPLayer
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.entry_variances import EntryVariances
from unrolled_vamp.operators.base import Problem

_LEAST_WEIGHT = 0.1  # The running mean spans about ten layers, which is several flickers.


class AveragedAMPLayer(AMPLayer):
    """A self-tuning AMP layer whose answer is the denoiser's at the running mean of (r, t).

    Entries that their few rows leave in doubt flicker between zero and a value, however strong the
    damping is. The iteration goes on as it is, and only the answer is steadied. While t still
    falls, the mean forgets as fast as t does.
    """

    def forward(self, state: State, problem: Problem) -> State:
        new, (r, t, groups) = super().forward(state, problem), state.noisy
        assert new.tuned is not None
        weight = (1 - groups.mean(new.noisy.variance) / groups.mean(t)).clamp_min(_LEAST_WEIGHT)
        r = torch.lerp(r, new.noisy.value, weight.to(r.dtype))
        noisy = Message(r, torch.lerp(t, new.noisy.variance, weight), groups)
        x, variance = new.tuned.prior.posterior(noisy)
        return new._replace(
            estimate=x, denoised=x, noisy=noisy, divergence=variance / noisy.variance
        )


def cavity(state: State) -> Message:
    """The state's (r, t), without the share of t that an entry's own variance v has caused.

    Under AMP with a variance for each entry, v comes back through the entry's rows, and adds about
    v Σ |bᵢ|⁴ to t. That matters only if the unit column b has few non-zeros.
    """
    kept, (r, t, groups) = state.find(EntryVariances), state.noisy
    if kept is None or (fourth_powers := kept.squares.entrywise(abs2)) is None:
        return state.noisy
    sums = fourth_powers.adjoint_product(t.new_ones(fourth_powers.rows))
    return Message(r, t / (1 + sums * state.divergence), groups)
