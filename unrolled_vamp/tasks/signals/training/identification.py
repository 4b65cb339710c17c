"""A stationary Gaussian or a scalar prior, fitted to measurements alone."""

import math

import torch
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.denoisers.vector_mixture import VectorMixture
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.priors.mixtures import GaussianMixture

_KNOTS, _BANDS = 32, 8
_SLABS = 5
_ROUNDS, _INNER_STEPS = 5, 30
_POOLED_ENTRIES = 2**16


def _responses(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """A's response (M, F) to waves of F frequencies, in cycles per sample, none of which wraps."""
    size = 2 * matrix.shape[1]
    if matrix.is_complex():
        return torch.fft.ifft(matrix, size, norm="ortho"), torch.fft.fftfreq(
            size, dtype=torch.float64
        )
    weights = torch.full((size // 2 + 1,), 2.0, dtype=torch.float64).index_fill(
        0, torch.tensor([0, size // 2]), 1
    )
    return torch.fft.rfft(matrix, size, norm="ortho") * weights.sqrt(), torch.fft.rfftfreq(
        size, dtype=torch.float64
    )


def _covariance(responses: Tensor, spectrum: Tensor, is_complex: bool) -> Tensor:
    """A C Aᴴ, for the stationary C of this spectrum."""
    if is_complex:
        return (responses * spectrum) @ responses.mH
    pairs = torch.view_as_real(responses)
    return (pairs * spectrum[:, None]).flatten(1) @ pairs.flatten(1).T


def check_identifiable(matrix: Tensor, finds_noise: bool) -> None:
    """Refuse a matrix under which two spectra, or a spectrum and the noise, give the same y."""
    responses, frequencies = _responses(matrix)
    bands = frequencies.argsort().tensor_split(min(_BANDS, max(1, matrix.shape[1] // 4)))
    parts = [
        _covariance(responses[:, b], torch.ones(len(b)).double(), matrix.is_complex())
        for b in bands
    ]

    def least_distinct(covariances: list[Tensor]) -> float:
        flat = torch.stack(covariances).flatten(1)
        sizes = flat.norm(dim=1, keepdim=True)
        flat = flat / sizes.clamp_min(0.3 * sizes.median())
        return float(torch.linalg.eigvalsh(flat @ flat.mH)[0])

    if least_distinct(parts) < 0.02:
        raise InputError(
            "These measurements cannot identify the prior: the matrix misses some frequencies or "
            "confuses them with others, as regular subsampling and blurs do. Measure with a random "
            "matrix or at random places, or give example signals."
        )
    if finds_noise and least_distinct([*parts, torch.eye(len(matrix)).to(parts[0])]) < 1e-4:
        raise InputError(
            "Under this matrix the measurements cannot tell noise from a white part of the "
            "signals. Give the noise variance."
        )


def fit_stationary(
    matrix: Tensor, y: Tensor, noise_variance: float | None
) -> tuple[VectorMixture, float]:
    """The Gaussian of constant mean and smooth spectrum under which y is likeliest, with σ²."""
    length, is_complex = matrix.shape[1], matrix.is_complex()
    responses, frequencies = _responses(matrix)
    flat, average = matrix.sum(1), y.mean(0)
    mean = (flat.conj() @ average) / (abs2(flat).sum() + 1e-6 * abs2(matrix).sum())
    centred = y - mean * flat
    power, gain = abs2(centred).mean(), abs2(matrix).sum() / len(matrix)
    scatter = centred.T @ centred.conj() / (len(y) * power)
    # Knots crowd at low frequencies, where real signals' spectra change fastest.
    warped = frequencies.sign() * (frequencies.abs() * 2).sqrt()
    knots = torch.linspace(
        float(warped.min()), 1, min(_KNOTS, max(2, length // 2)), dtype=torch.float64
    )
    hats = (1 - (warped[:, None] - knots).abs() / (knots[1] - knots[0])).relu()
    logs, log_noise = (
        torch.zeros_like(knots, requires_grad=True),
        torch.full((), -5.0, dtype=torch.float64, requires_grad=True),
    )

    def noise() -> Tensor:
        return 1e-9 + (log_noise.exp() if noise_variance is None else noise_variance / power)

    def loss() -> Tensor:
        optimizer.zero_grad()
        covariance = _covariance(responses, (hats @ logs).clamp(-25, 15).exp() / gain, is_complex)
        ridge = noise() + 1e-12 * covariance.diagonal().real.sum()
        factor = torch.linalg.cholesky(covariance + ridge * torch.eye(len(matrix)))
        value = (
            2 * factor.diagonal().real.log().sum()
            + torch.cholesky_solve(scatter, factor).trace().real
        )
        value = value + logs.diff().square().sum() / len(y)
        value.backward()
        return value

    optimizer = torch.optim.LBFGS([logs, log_noise], max_iter=150, line_search_fn="strong_wolfe")
    with torch.enable_grad():
        optimizer.step(loss)
    spectrum = (hats @ logs.detach()).clamp(-25, 15).exp() * (power / gain)
    lags = torch.fft.ifft(spectrum) if is_complex else torch.fft.irfft(spectrum)
    places = torch.arange(length)
    covariance = lags[places[:, None] - places]
    gaussian = VectorMixture.from_covariances([1.0], mean.expand(1, length), covariance[None], 2048)
    return gaussian, float(noise().detach() * power) if noise_variance is None else noise_variance


@torch.no_grad()
def fit_scalar(
    operator: Operator, y: Tensor, noise_variance: float | None
) -> tuple[GaussianMixture, float]:
    """A prior for independent entries, and σ², by EM over all signals with VAMP as its E-step."""
    y = y[:: math.ceil(len(y) * operator.columns / _POOLED_ENTRIES)]
    guess = GaussianMixture([0.8, 0.1, 0.05, 0.05], [0, 0, 0.7, -0.7], [0, 0.02, 0.5, 0.5])
    net = VAMP(operator, guess, noise_variance, depth=40, self_tuning=True)
    state = net.run(net.make_problem(y)).state
    assert state.noise_variance is not None
    noise = float(state.noise_variance.median()) if noise_variance is None else noise_variance
    # Zero, and slabs that start on groups of the estimates' other values.
    ordered = state.estimate.flatten()[
        abs2(state.estimate).flatten() > 0.01 * abs2(state.estimate).mean()
    ]
    groups = ordered[ordered.real.argsort()].tensor_split(min(_SLABS, max(1, len(ordered) // 2)))
    means = torch.stack([0 * ordered.mean(), *(group.mean() for group in groups)])
    variances = torch.stack(
        [0 * ordered.std(), *(group.var() + 0.05 * ordered.var() for group in groups)]
    )
    share = min(0.95, len(ordered) / state.estimate.numel())
    weights = torch.tensor([1 - share] + [share / len(groups)] * len(groups), dtype=torch.float64)
    for _ in range(_ROUNDS):
        r, t = (
            state.noisy.value.flatten(),
            state.noisy.variance.expand(state.estimate.shape).flatten(),
        )
        for _ in range(_INNER_STEPS):
            spread, offset = variances[:, None] + t, r - means[:, None]
            logits = (abs2(offset) / spread + spread.log()) * (-1.0 if r.is_complex() else -0.5)
            shares = (weights.log()[:, None] + logits).softmax(0)
            # Scoring steps, which unlike EM's own are quick where the noise hides a narrow slab.
            trust = shares / spread
            moved = (trust * offset).sum(1) / trust.sum(1).clamp_min(1e-300)
            factor = (trust * abs2(offset) / spread).sum(1) / trust.sum(1).clamp_min(1e-300)
            weights, means = shares.mean(1).clamp_min(1e-6), means + moved * (variances > 0)
            variances = variances * factor.clamp(0.5, 2)
        prior = GaussianMixture(weights, means, variances)
        net = VAMP(operator, prior, noise, depth=30, damping=0.7)
        problem = net.make_problem(y)
        state = net.run(problem).state
        if noise_variance is None and state.message is not None:
            refit = problem.operator.fit_noise(
                state.message, problem, problem.operator.unreachable(problem)
            )
            noise = float(refit.noise_variance.median())
    return prior, noise
