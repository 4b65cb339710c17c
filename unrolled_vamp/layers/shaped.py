"""Shaped messages: the Onsager rule for a learned prior under an operator that does not mix."""

from typing import Any, NamedTuple

from torch import Tensor

from unrolled_vamp.core.messages import WHOLE_VECTOR, Correction, Estimate, Message
from unrolled_vamp.denoisers.vector_mixture import VectorMixture
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.mean_mode import MeanMode
from unrolled_vamp.layers.onsager import Onsager
from unrolled_vamp.layers.tuning import refit_noise
from unrolled_vamp.operators.base import Operator, Problem
from unrolled_vamp.operators.convert import as_operator
from unrolled_vamp.operators.wrapper import Wrapper

# Eigenvalues of C count as at least this share of their mean, so that W can be inverted.
_FLOOR = 1e-8
# A trained denoiser is biased by about this share of t, in energy. Chosen on held-out heartbeats of
# one and of two leads.
_BIAS = 1e-3
_ROUNDS = 8  # Each round of `Coloured.ratio` about halves its error in decibels.


class Coloured(Wrapper):
    """A W, where W = C^¼ colours white signals z a little as the ``gaussian``'s are coloured.

    ``entries`` are those of A, as a map to ``operator.as_equations(y)``.
    """

    def __init__(self, operator: Operator, entries: Tensor, gaussian: VectorMixture) -> None:
        super().__init__(operator)
        self.gaussian, self.floor = gaussian, _FLOOR * float(gaussian.moments()[1])
        self.formed = as_operator(gaussian.filtered(entries.conj(), self._root).conj())

    def _root(self, values: Tensor) -> Tensor:
        return (values + self.floor) ** 0.25

    def coloured(self, z: Tensor, power: int = 1) -> Tensor:
        """W z, or another ``power`` of W times z."""
        flat = z.flatten(-len(self.input_shape))
        return self.gaussian.filtered(flat, lambda each: self._root(each) ** power).view_as(z)

    def ratio(self, odds: Tensor) -> Tensor:
        """The q at which a Wiener filter w/(w + q) has a mean gain of 1/(1 + ``odds``).

        w are the eigenvalues of W².
        """
        w = self._root(self.gaussian.eigenvalues().to(odds)).square()
        q = odds * w.mean()
        for _ in range(_ROUNDS):
            q = odds * (w / (w + q)).mean(-1, keepdim=True) / (1 / (w + q)).mean(-1, keepdim=True)
        return q

    def anchored(self, x: Tensor, noisy: Message, gain: Tensor | float) -> Tensor:
        """A denoiser's answer x, with the Wiener filter's in the modes far above the noise.

        In a mode of variance λ, all that a denoiser should change has an energy of t²/λ. Where its
        bias is larger and y measures nothing, the layers would add that up into a drift. ``gain``
        is the signal's amplitude over the examples'.
        """
        x, r, t = (
            (each / gain).flatten(-len(self.input_shape))
            for each in (x, noisy.value, noisy.variance / gain)
        )
        wiener = self.gaussian.denoise(Message(r, t, WHOLE_VECTOR))
        change = self.gaussian.filtered(x - wiener, lambda values: t / (t + _BIAS * values))
        return gain * (wiener + change).view_as(noisy.value)

    def product(self, x: Tensor) -> Tensor:
        return self.operator.product(self.coloured(x))

    def energy(self, like: Tensor) -> Tensor:
        return self.formed.energy(like)

    def modes(self, like: Tensor) -> Tensor | None:
        return self.formed.modes(like)

    def prepare(self, y: Tensor) -> Any:
        return self.formed.prepare(self.operator.as_equations(y))

    def solve(self, message: Message, prepared: Any, noise_variance: Tensor) -> Correction:
        z, t = (each.flatten(-len(self.input_shape)) for each in message[:2])
        noise = noise_variance * self.rows / self.equations
        step, *shares = self.formed.solve(Message(z, t, WHOLE_VECTOR), prepared, noise)
        return Correction(step.view_as(message.value), *map(self.per_signal, shares))


class Shaping(NamedTuple):
    """The LMMSE stage's problem in z. A start turns on :class:`Shaped` by leaving this."""

    operator: Coloured
    prepared: Any


class Shaped(Onsager):
    """:class:`Onsager`, but the LMMSE stage takes r₂ − x to have the covariance a √C, not t₂ I.

    A denoiser of correlated signals leaves most of its error in their strong modes. A random matrix
    does not mind, but across a gap or under a blur a white message spreads too little of what is
    measured. So the stage works on z = W⁻¹ x, where W = C^¼, with the message (z₂, a):

        r₁ = W ẑ + q₂ W⁻¹ (ẑ − z₂);    t₁ = q₂ a;    z₂ = W⁻¹ x₁ + W (x₁ − r₁)/q₁;    a = t₁/q₁

    Each q gives the Wiener filter W²/(W² + q) the divergence that its stage has shown: 1 − α₂ or
    α₁. With W = I this is the textbook rule, and under a random matrix it has the same fixed point.
    x₁ is first :meth:`Coloured.anchored`.

    Without a :class:`Shaping` in the state, the rule is :class:`Onsager`.
    """

    def plan(self, state: State, problem: Problem) -> tuple[State, Problem]:
        if (shaping := state.find(Shaping)) is None:
            return state, problem
        return state.without(MeanMode), problem._replace(**shaping._asdict())

    def find_noise(self, state: State, problem: Problem) -> tuple[State, Problem]:
        """:func:`refit_noise`, for messages in either form."""
        return refit_noise(*self.plan(state, problem))

    def _extrinsic(
        self, result: Correction | Estimate, message: Message, problem: Problem
    ) -> Message:
        operator, (r, t, groups) = problem.operator, message
        if not isinstance(operator, Coloured):
            return super()._extrinsic(result, message, problem)
        if isinstance(result, Correction):
            q = operator.ratio(result.divergence / result.complement)
            pull = q * operator.coloured(result.step, -1)
            return Message(operator.coloured(r + result.step) + pull, q * t, groups)
        x, alpha = result.value, result.divergence.clamp_min(1e-6)
        q = operator.ratio((1 - alpha) / alpha)
        x = operator.anchored(x, message, 1.0 if problem.side is None else problem.side)
        return Message(operator.coloured(x, -1) + operator.coloured(x - r) / q, t / q, groups)
