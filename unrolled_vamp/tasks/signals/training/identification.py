"""A stationary Gaussian or a scalar prior, fitted to measurements alone."""

import math

import torch
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.denoisers.vector_mixture import VectorMixture, posterior_shares
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.priors.base import Components
from unrolled_vamp.priors.mixtures import GaussianMixture
from unrolled_vamp.tasks.signals.training.examples import MAX_RANK
from unrolled_vamp.training.scalar_priors import fit_prior

# The knots of the log spectrum, and the frequency bands that the matrix must tell apart.
_KNOTS, _BANDS = 32, 8
# The least eigenvalues at which the bands, and the bands with the noise, count as distinct. Both
# were chosen by experiment, to pass random matrices and to refuse regular subsampling and blurs.
_DISTINCT_BANDS, _DISTINCT_NOISE = 0.02, 1e-4
# A scalar prior's runs of VAMP, the scoring steps after each run, and the entries of x that it is
# fitted to. All were chosen by experiment.
_ROUNDS, _SCORING_STEPS, _POOLED_ENTRIES = 5, 30, 2**16


def _frequencies(matrix: Tensor) -> Tensor:
    """The 2 N frequencies of a spectrum, in cycles per sample. Real signals ignore their sign.

    With a period of 2 N, the two ends of a signal are not taken for neighbours.
    """
    frequencies = torch.fft.fftfreq(2 * matrix.shape[1], dtype=torch.float64)
    return frequencies if matrix.is_complex() else frequencies.abs()


def _covariance(matrix: Tensor, spectrum: Tensor) -> Tensor:
    """A C Aᴴ, for the stationary covariance C that has this power spectrum."""
    filtered = torch.fft.fft(torch.fft.ifft(matrix, len(spectrum)) * spectrum)[:, : matrix.shape[1]]
    return (filtered if matrix.is_complex() else filtered.real) @ matrix.mH


def check_identifiable(matrix: Tensor, finds_noise: bool) -> None:
    """Refuse a matrix under which two spectra, or a spectrum and the noise, give the same y.

    Each frequency band adds a covariance of its own to y. These must be linearly independent.
    """
    order = _frequencies(matrix).argsort()
    parts = [
        _covariance(matrix, torch.zeros(len(order)).index_fill(0, band, 1))
        for band in order.tensor_split(min(_BANDS, max(1, matrix.shape[1] // 4)))
    ]
    if _independence(parts) < _DISTINCT_BANDS:
        raise InputError(
            "These measurements cannot identify the prior: the matrix misses some frequencies or "
            "confuses them with others, as regular subsampling and blurs do. Measure with a random "
            "matrix or at random places, or give example signals."
        )
    white = torch.eye(len(matrix), dtype=matrix.dtype)
    if finds_noise and _independence([*parts, white]) < _DISTINCT_NOISE:
        raise InputError(
            "Under this matrix the measurements cannot tell noise from a white part of the "
            "signals. Give the noise variance."
        )


def _independence(covariances: list[Tensor]) -> float:
    """The least eigenvalue of the Gram matrix: 1 if they are orthogonal, 0 if dependent."""
    flat = torch.stack(covariances).flatten(1)
    norms = flat.norm(dim=1, keepdim=True)
    # A band that the matrix hardly measures is not scaled up to unit norm, so it counts as missing.
    flat = flat / norms.clamp_min(0.3 * norms.median())
    return float(torch.linalg.eigvalsh(flat @ flat.mH)[0])


def fit_stationary(
    matrix: Tensor, y: Tensor, noise_variance: float | None
) -> tuple[VectorMixture, float]:
    """The Gaussian of constant mean and smooth spectrum under which y is likeliest, and σ².

    The log spectrum is linear between knots. L-BFGS minimizes log det S + tr(S⁻¹ Ŝ), where
    S = A C Aᴴ + σ² I and Ŝ is the sample covariance of y, in units in which y has variance 1.
    """
    length, frequencies = matrix.shape[1], _frequencies(matrix)
    row_sums, energy = matrix.sum(1), abs2(matrix).sum()
    mean = (row_sums.conj() @ y.mean(0)) / (abs2(row_sums).sum() + 1e-6 * energy)
    centred = y - mean * row_sums
    power = abs2(centred).mean()
    sample = centred.T @ centred.conj() / (len(y) * power)
    # The knots crowd at low frequencies, where the spectra of real signals change fastest.
    warped = frequencies.sign() * (frequencies.abs() * 2).sqrt()
    count = min(_KNOTS, max(2, length // 2))
    knots = torch.linspace(float(warped.min()), 1, count, dtype=torch.float64)
    interpolation = (1 - (warped[:, None] - knots).abs() / (knots[1] - knots[0])).relu()
    log_spectrum = torch.zeros_like(knots, requires_grad=True)
    log_noise = torch.full((), -5.0, dtype=torch.float64, requires_grad=True)

    def spectrum() -> Tensor:
        return (interpolation @ log_spectrum).clamp(-25, 15).exp() * (len(matrix) / energy)

    def noise() -> Tensor:
        return 1e-9 + (log_noise.exp() if noise_variance is None else noise_variance / power)

    def loss() -> Tensor:
        optimizer.zero_grad()
        covariance = _covariance(matrix, spectrum())
        ridge = noise() + 1e-12 * covariance.trace().real
        factor = torch.linalg.cholesky(covariance + ridge * torch.eye(len(matrix)))
        value = (
            2 * factor.diagonal().real.log().sum()
            + torch.cholesky_solve(sample, factor).trace().real
            + log_spectrum.diff().square().sum() / len(y)  # a prior that keeps the spectrum smooth
        )
        value.backward()
        return value

    optimizer = torch.optim.LBFGS(
        [log_spectrum, log_noise], max_iter=150, line_search_fn="strong_wolfe"
    )
    optimizer.step(loss)
    lags = torch.fft.ifft(power * spectrum().detach())
    differences = torch.arange(length)[:, None] - torch.arange(length)
    covariance = (lags if matrix.is_complex() else lags.real)[differences]
    gaussian = VectorMixture.from_covariances(
        [1.0], mean.expand(1, length), covariance[None], MAX_RANK
    )
    return gaussian, float(noise().detach() * power) if noise_variance is None else noise_variance


@torch.no_grad()
def fit_scalar(
    operator: Operator, y: Tensor, noise_variance: float | None
) -> tuple[GaussianMixture, float]:
    """A prior for independent entries, and σ², by EM on all the signals together.

    Self-tuning VAMP, which fits each signal alone, gives the start. Each round then fits one
    mixture to the denoiser's inputs r₁ = x + N(0, t₁) of all signals, and runs VAMP with it.
    """
    y = y[:: math.ceil(len(y) * operator.columns / _POOLED_ENTRIES)]
    guess = GaussianMixture([0.8, 0.1, 0.05, 0.05], [0, 0, 0.7, -0.7], [0, 0.02, 0.5, 0.5])
    net = VAMP(operator, guess, noise_variance, depth=40, self_tuning=True)
    state = net.run(net.make_problem(y)).state
    assert state.noise_variance is not None
    noise = float(state.noise_variance.median()) if noise_variance is None else noise_variance
    # Estimates below a tenth of their root mean square start the mixture's atom at zero.
    squares = abs2(state.estimate)
    mixture = fit_prior(state.estimate * (squares > 0.01 * squares.mean())).components()
    for _ in range(_ROUNDS):
        for _ in range(_SCORING_STEPS):
            mixture = _scoring_step(mixture, state.noisy)
        prior = GaussianMixture(*mixture)
        net = VAMP(operator, prior, noise, depth=30, damping=0.7)
        problem = net.make_problem(y)
        state = net.run(problem).state
        if noise_variance is None and state.message is not None:
            refit = problem.operator.fit_noise(
                state.message, problem, problem.operator.unreachable(problem)
            )
            noise = float(refit.noise_variance.median())
    return prior, noise


def _scoring_step(mixture: Components, noisy: Message) -> Components:
    """Refit a mixture for x to r = x + N(0, t), with r shaped (count, N).

    Each component moves to the precision-weighted mean of its entries, and its variance is scaled
    by their normalized misfit. The M-step of EM is far slower for a component narrower than the
    noise. An atom keeps its place.
    """
    weights, means, variances = mixture
    spread, offset = variances[:, None, None] + noisy.variance, noisy.value - means[:, None, None]
    misfit = abs2(offset) / spread
    shares = posterior_shares(weights, misfit + spread.log(), offset.is_complex())
    precisions = shares / spread / (shares / spread).sum((1, 2), keepdim=True).clamp_min(1e-300)
    return Components(
        shares.mean((1, 2)).clamp_min(1e-6),
        means + (precisions * offset).sum((1, 2)) * (variances > 0),
        variances * (precisions * misfit).sum((1, 2)).clamp(0.5, 2),
    )
