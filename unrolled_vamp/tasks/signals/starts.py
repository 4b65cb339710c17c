"""The starts that a learned prior gives VAMP, from what it knows of the signals' covariance."""

from collections.abc import Callable

import torch
from torch import Tensor

from unrolled_vamp.core.messages import Bounds, Estimate, Message, extrinsic
from unrolled_vamp.core.tensors import abs2, matmul, to_complex, to_double
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.denoisers.vector_mixture import VectorMixture
from unrolled_vamp.layers.base import State
from unrolled_vamp.layers.mean_mode import MeanMode
from unrolled_vamp.layers.onsager import AdaptiveDamping
from unrolled_vamp.layers.starts import LinearEstimate, Start
from unrolled_vamp.operators.base import Operator, Problem
from unrolled_vamp.operators.convert import as_matrix
from unrolled_vamp.operators.matrices.dense import factorize
from unrolled_vamp.operators.matrices.randomness import looks_haar
from unrolled_vamp.tasks.signals.levels import Levels, gain_beyond
from unrolled_vamp.tasks.signals.posterior import FoundNoise, MeasuredMixture
from unrolled_vamp.tasks.signals.stationary import StationaryGaussian
from unrolled_vamp.theory.evolution.stand_in import StandIn

# The first damping of r₁ under an operator that does not mix. Chosen by experiment.
_UNMIXED_WEIGHT = 0.5
# A linear estimate's expected error is at least this share of the signal's variance. That covers
# rounding, and a covariance that is too sure of itself.
_LEAST_ERROR = 1e-4


class _MixtureStart(Start):
    """A start that holds a mixture's exact posterior under the operator, formed as a matrix."""

    def __init__(self, mixture: VectorMixture, operator: Operator) -> None:
        super().__init__()
        matrix = equations_matrix(operator).to(mixture.weights.value.device)
        crosses = mixture.covariances_times(matrix.mH)
        self.posterior = MeasuredMixture(
            matrix, mixture.weights.value, mixture.means.value, crosses
        )
        self.matrix, self.diagonals = FixedArray(matrix), FixedArray(mixture.diagonals())
        # A complex measurement of a real signal is two equations, each with half the noise.
        self.noise_share = operator.rows / operator.equations

    def equations(self, problem: Problem) -> tuple[Tensor, Tensor]:
        """y as (count, equations), and the noise variance of one equation as (count, 1)."""
        y, noise = problem.operator.as_equations(problem.y), problem.noise_variance
        return y.reshape(-1, y.shape[-1]), self.noise_share * noise.reshape(-1, 1)


def equations_matrix(operator: Operator) -> Tensor:
    """The matrix that maps x to ``operator.as_equations(y)``, in double precision."""
    return operator.as_equations(
        to_double(as_matrix(operator)).T.unflatten(1, operator.output_shape)
    ).T


class ExactStart(_MixtureStart):
    """Starts at the exact posterior mean under a Gaussian or a mixture, which ends the run.

    A signal far beyond the examples' ``levels`` is divided by its gain first. The gain comes from
    the LMMSE estimate under N(0, E[x xᴴ]), which is linear in y and knows the signals' mean.
    """

    def __init__(self, mixture: VectorMixture, operator: Operator, levels: Levels | None) -> None:
        super().__init__(mixture, operator)
        matrix, weights, means = self.matrix.value, mixture.weights.value, mixture.means.value
        crosses = mixture.covariances_times(matrix.mH) + (
            means[:, :, None] * self.posterior.measured_means.value[:, None].conj()
        )
        cross = (weights[:, None, None] * crosses).sum(0, keepdim=True)
        self.zero_mean = MeasuredMixture(matrix, weights.new_ones(1), 0 * means[:1], cross)
        for array in self.zero_mean.children():  # A checkpoint need not hold what is derived.
            array.register_buffer("exact", array.get_buffer("exact"), persistent=False)
        self.levels = levels
        self.power = float(weights @ (self.diagonals.value + abs2(means)).mean(1))

    def _gain(self, y: Tensor, noise: Tensor, noise_is_known: bool) -> Tensor:
        """Each signal's amplitude over the examples', as :func:`gain_beyond` defines it."""
        if self.levels is None:
            return torch.ones_like(noise)
        model, (rows, length) = self.zero_mean, self.matrix.shape
        variances, gains = model.variances.like(y)[0], model.gains.like(y)[0]
        # The estimator gets a first guess of the gain, or it would take a loud signal for noise.
        scale = ((abs2(y).mean(-1, keepdim=True) - noise) / variances.mean()).clamp_min(1)
        noise = (noise if noise_is_known else model.find_noise(y, scale, noise).median) / scale
        visible = (abs2(gains).mean(-1) / (variances + noise)).sum(-1, keepdim=True)
        ratio = abs2(model(y, noise)[0]).mean(-1, keepdim=True) / visible
        share = torch.full_like(ratio, min(1, rows / length))
        return gain_beyond(self.levels, ratio, visible, share, self.power, length)

    def forward(self, problem: Problem) -> State:
        y, noise = self.equations(problem)
        gain = self._gain(y, noise, problem.noise_is_known)
        y, noise = y / gain, noise / gain.square()
        found = FoundNoise(noise, noise, noise)
        if not problem.noise_is_known:
            found = self.posterior.find_noise(y, 1.0, noise)
        estimate = gain * self.posterior(y, found.cautious)[0]
        return self._ending(estimate, gain.square() * torch.stack(found), problem)

    def _ending(self, estimate: Tensor, noises: Tensor, problem: Problem) -> State:
        """The exact state, which keeps the stacked ``noises`` as a :class:`FoundNoise`."""
        given = problem.noise_variance
        found = FoundNoise(*(noises / self.noise_share).to(given).reshape(3, *given.shape))
        return exact_state(estimate, found.median, problem).keeping(found)

    def variance(self, state: State, problem: Problem) -> Tensor:
        gain = self._gain(*self.equations(problem), problem.noise_is_known)
        y, noise = self.equations(problem._replace(noise_variance=state.get(FoundNoise).mean))
        variance = self.posterior.variance(
            y / gain, noise / gain.square(), self.diagonals.value.double()
        )
        return (gain.square() * variance).reshape(state.estimate.shape).to(noise)


def exact_state(estimate: Tensor, noise_variance: Tensor, problem: Problem) -> State:
    """The state that ends a run at this posterior mean. Both tensors may have any shape."""
    estimate = estimate.reshape(problem.zeros().shape)
    return State(
        estimate=estimate,
        noisy=Message(estimate, problem.power, problem.operator.groups),
        denoised=estimate,
        is_exact=True,
        noise_variance=noise_variance.reshape(problem.noise_variance.shape),
    )


class GaussianStart(_MixtureStart):
    """Starts at the fixed point of VAMP under the signals' Gaussian, scaled to each signal.

        u = Aᴴ S⁻¹ (y − A μ);    r₁ = μ + C u + t* u;    t₁ = ⟨|t* u|²⟩ / (1 − α)

    t* solves ⟨1/(λ + t*)⟩ = Tr(Aᴴ S⁻¹ A)/N. From the prior's moments instead, VAMP runs away on
    strongly correlated signals.

    Attributes:
        reach: ‖Aᴴ q‖² for each eigenvector q of S, so that Tr(Aᴴ S⁻¹ A) is a sum over them.
    """

    def __init__(self, gaussian: VectorMixture, operator: Operator) -> None:
        super().__init__(gaussian, operator)
        self.eigenvalues = FixedArray(gaussian.eigenvalues())
        self.reach = FixedArray(
            abs2(matmul(self.posterior.modes.value[0].mH, self.matrix.value)).sum(1)
        )
        _, singular_values, right = factorize(self.matrix.value)
        self.mixes = operator.isotropic or looks_haar(singular_values, right)
        self.mean_mode = strong_mean_mode(operator, self.mixes)

    def forward(self, problem: Problem) -> State:
        posterior, (y, noise) = self.posterior, self.equations(problem)
        variances, values = posterior.variances.like(y)[0], self.eigenvalues.like(y)
        # The covariance is scaled so that it explains the energy of y − A μ beyond the noise.
        energy = abs2(y - posterior.measured_means.like(y)).mean(-1, keepdim=True)
        scale = ((energy - noise).maximum(0.1 * noise) / variances.mean()).detach()
        assumed = noise
        if not problem.noise_is_known:
            assumed, noise, _ = posterior.find_noise(y, scale, noise)
        linear, score = posterior(y, assumed / scale)
        precision = (self.reach.like(y) / (variances + assumed / scale)).sum(-1, keepdim=True)
        error = self._error(y, score, noise, scale)
        u, noise = matmul(score, self.matrix.like(y).conj()), noise / self.noise_share
        state = fixed_point_state(
            linear, u, precision, values, noise, problem, self.mean_mode, self.mixes
        )
        error = error.reshape(problem.noise_variance.shape)
        return state.keeping(LinearEstimate(state.estimate, state.noisy, error))

    def _error(self, y: Tensor, score: Tensor, noise: Tensor, scale: Tensor) -> Tensor:
        """The Wiener estimate's mean squared error, raised for a y that is rougher than C says."""
        posterior, power = self.posterior, self.eigenvalues.like(y).mean()
        variances = posterior.variances.like(y)[0] + noise / scale
        explained = (abs2(posterior.gains.like(y)[0]).mean(-1) / variances).sum(-1, keepdim=True)
        misfit = ((y - posterior.measured_means.like(y)).conj() * score).real.mean(-1, keepdim=True)
        return scale.maximum(misfit) * (power - explained).maximum(_LEAST_ERROR * power)


def strong_mean_mode(operator: Operator, mixes: bool) -> MeanMode | None:
    """The operator's :class:`MeanMode`, if it measures the mean strongly enough to need one."""
    ones = torch.ones((*operator.batch_shape, *operator.input_shape), device=operator.device)
    is_complex = operator.is_complex and not operator.real_signals
    mean_mode = MeanMode(operator, to_complex(ones) if is_complex else ones)
    return mean_mode if mean_mode.is_strong(mixes) else None


def fixed_point_state(
    linear: Tensor,
    u: Tensor,
    trace: Tensor,
    values: Tensor,
    noise_variance: Tensor,
    problem: Problem,
    mean_mode: MeanMode | None,
    mixes: bool = False,
) -> State:
    """The state of :class:`GaussianStart`, from the Wiener estimate, u and Tr(Aᴴ S⁻¹ A).

    u is a flat vector for each signal, and ``values`` are the eigenvalues of the covariance.
    """
    operator, shape, power = problem.operator, problem.zeros().shape, problem.power
    t = _fixed_point(values, lambda _: trace / len(values))
    variance = abs2(t * u).mean(-1, keepdim=True) / (t / (values + t)).mean(-1, keepdim=True)
    linear = linear.reshape(shape)
    noisy = Message(linear + (t * u).reshape(shape), variance.reshape(power.shape), operator.groups)
    weight = torch.full_like(power, 1.0 if mixes or operator.isotropic else _UNMIXED_WEIGHT)
    state = State(
        estimate=linear,
        noisy=Bounds().clip_variance(noisy, power),
        denoised=linear,
        noise_variance=(
            None if problem.noise_is_known else noise_variance.reshape(problem.noise_variance.shape)
        ),
        parts=(AdaptiveDamping(weight, torch.zeros_like(linear)),),
    )
    return state if mean_mode is None else state.keeping(mean_mode)


def _fixed_point(values: Tensor, precision: Callable[[Tensor], Tensor]) -> Tensor:
    """VAMP's t₁ at its fixed point, under a Gaussian prior with the eigenvalues λ = ``values``.

    It solves ⟨1/(λ + t₁)⟩ = ``precision(t₁)``, which is Tr(Aᴴ S⁻¹ A)/N. Bisection in log t₁ covers
    1e-12 to 1e4 times the mean of λ, and ends within 0.5%.
    """
    t, factor = values.mean(-1, keepdim=True) * 1e-4, 1e4
    for _ in range(12):
        is_low = (values + t).reciprocal().mean(-1, keepdim=True) > precision(t)
        t, factor = torch.where(is_low, t * factor, t / factor), factor**0.5
    return t


def limit_start(
    gaussian: VectorMixture | StationaryGaussian,
    problem: Problem,
    x: Tensor,
    unit_noise: Tensor,
    noise_variance: float,
) -> State:
    """:class:`GaussianStart` for large N, on the stand-in for a random matrix.

    The true x need not follow the Gaussian, and the true ``noise_variance`` need not be the
    problem's. So the true variance τ₁ of r₁ − x differs from the t₁ that the start assumes.
    """
    operator, power = problem.operator, problem.power
    assert isinstance(operator, StandIn)
    # These are the true signal's energies along the eigenvectors of the covariance.
    energies, average = gaussian.energies(x - gaussian.moments()[0]), operator.groups.mean
    values, s = gaussian.eigenvalues().double(), operator.singular_values.value
    scale = (average(energies) / values.mean()).clamp_min(1e-12)

    def iteration(t1: Tensor) -> tuple[Tensor, ...]:
        """From t₁: the Wiener gains and α₁, the LMMSE gains and 1 − α₂, and Tr(Aᴴ S⁻¹ A)/N."""
        gains = scale * values / (scale * values + t1)
        alpha = gains.mean(-1, True).clamp(1e-9, 1 - 1e-9)
        t2 = t1 * alpha / (1 - alpha)
        lmmse_gains, _, complement = operator.filter(s, t2, problem.noise_variance)
        return gains, alpha, lmmse_gains, complement, complement / t2

    t1 = _fixed_point(scale * values, lambda t1: iteration(t1)[-1])
    gains, alpha, lmmse_gains, complement, _ = iteration(t1)
    # Each stage is linear, so the true variances follow τ₂ = a + b τ₁ and τ₁ = c + d τ₂.
    a = average((1 - gains).square() * energies) / (1 - alpha).square()
    b = average((gains - alpha).square()) / (1 - alpha).square()
    c = operator.spectral_mean(lmmse_gains.square()) * noise_variance / complement.square()
    d = operator.spectral_mean((lmmse_gains * s - complement).square()) / complement.square()
    tau1 = (c + d * a) / (1 - d * b)
    # One more round on the stand-in itself, so that r₁'s error is correlated as it should be.
    before = Message(x + tau1.sqrt() * unit_noise, t1 / scale, operator.groups)
    wiener = gaussian.denoise(before)
    message = extrinsic(Estimate(wiener, alpha), before._replace(variance=t1))
    r = extrinsic(operator.solve(message, problem.prepared, problem.noise_variance), message).value
    variance = average((1 - gains).square() * (energies + tau1)) / (1 - alpha)
    noisy = Bounds().clip_variance(Message(r, variance, operator.groups), power)
    return State(estimate=wiener, noisy=noisy, denoised=wiener)
