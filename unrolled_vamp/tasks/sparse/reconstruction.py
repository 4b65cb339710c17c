"""Recover x from A and y alone."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_number
from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.entries import masked_as_nan
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import (
    TensorLike,
    as_tensor,
    full_precision,
)
from unrolled_vamp.denoisers.probed import as_denoiser
from unrolled_vamp.evaluation.result import Recovery, describe_undetermined
from unrolled_vamp.evaluation.weighting import with_weights
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.tasks.signals.filling import fill
from unrolled_vamp.tasks.sparse.given_prior import GivenPrior
from unrolled_vamp.tasks.sparse.named_prior import NamedPrior


def reconstruct(
    A: Any,
    y: TensorLike,
    *,
    prior: str | Denoiser | Callable[..., Any] = "auto",
    basis: str | TensorLike | None = None,
    noise_variance: float | None = None,
    weights: TensorLike | None = None,
    likelihood: Likelihood | None = None,
) -> Recovery:
    """Recover x from y = A x + w, with nothing else known, and say how good the answer is.

    Self-tuning VAMP fits the noise and the prior to each signal, stops when that signal has
    converged, and tries more carefully where the result is unreliable. If the residual shows
    outliers or uneven noise, they are weighed down, as the result's ``weights`` show.

    Args:
        A: the (M, N) matrix, real or complex, dense or sparse, or an operator, of any size. It
            is factorized only where that is the faster way.
            None means that y is the signal itself, with noise, and NaN in its gaps. The prior must
            then be a learned one, and the last axis of y may have any length.
        y: the measurements, shaped (*batch, M). Results have their precision and their device.
            An entry that is NaN or masked is missing.
        prior: "sparse" fits a Bernoulli-Gaussian, "mixture" zeros plus three Gaussians, and "auto"
            the second where the first fails. A scalar prior object is the family and the first
            guess of the fit. With what :func:`learn_prior` gives, or with any module or function
            that denoises, only the noise is fitted.
        basis: where x is sparse: "dct", a wavelet such as "db4", or a matrix Ψ with x = Ψ c.
        noise_variance: σ² if it is known. It is then used as given, and never tuned.
        weights: w, which broadcasts against y. Measurement i has the noise variance σ²/wᵢ.
        likelihood: how y comes from A x, if not by Gaussian noise. Its parameters, the noise
            among them, are only first guesses.

    >>> from unrolled_vamp import BernoulliGaussian
    >>> A = torch.randn(100, 200, generator=torch.Generator().manual_seed(0))
    >>> x = BernoulliGaussian(density=0.1).sample(200, generator=1)
    >>> result = reconstruct(A, A @ x)
    >>> torch.allclose(result.estimate, x, atol=1e-4), bool(result.reliable)
    (True, True)
    """
    if A is None:
        if basis is not None or likelihood is not None:
            raise InputError("With no operator, reconstruct takes no basis and no likelihood.")
        return fill(y, prior, noise_variance, weights)
    device = y.device if isinstance(y, Tensor) else None
    reconstructor = Reconstructor(A, prior=prior, basis=basis, likelihood=likelihood, device=device)
    result = reconstructor(y, noise_variance, weights=weights)
    # A prior that relates the entries to each other is meant to fill in those that y misses.
    is_separable = isinstance(prior, str) or getattr(prior, "separable", False)
    if is_separable and result.undetermined is not None and result.undetermined.any():
        is_by_matrix = reconstructor.undetermined is not None and reconstructor.undetermined.equal(
            result.undetermined
        )
        warnings.warn(
            describe_undetermined(result.undetermined)
            if is_by_matrix
            else result._why_undetermined(),
            stacklevel=2,
        )
    return result


class Reconstructor:
    """:func:`reconstruct` for many calls with one matrix, which is prepared only once.

    It takes the arguments of :func:`reconstruct`, and the ``device`` to work on. A call takes y,
    shaped (*batch, M), and optionally its noise variance and its weights.

    >>> recover = Reconstructor([[2.0, 1.0], [1.0, 3.0]])
    >>> recover([[3.0, 4.0], [4.0, 2.0]], noise_variance=0).estimate.round().abs().tolist()
    [[1.0, 1.0], [2.0, 0.0]]
    """

    operator: Operator
    """A."""
    undetermined: Tensor | None
    """As in :class:`Recovery`."""

    @torch.no_grad()
    def __init__(
        self,
        A: Any,
        *,
        prior: str | Denoiser | Callable[..., Any] = "auto",
        basis: str | TensorLike | None = None,
        likelihood: Likelihood | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        if not isinstance(prior, str) and basis is not None:
            raise InputError(
                "basis does not go with a prior object, which describes x itself. Pass A Ψ as "
                "the matrix, or name the prior: 'auto', 'sparse' or 'mixture'."
            )
        self._method = (
            NamedPrior(A, prior, basis, likelihood, device)
            if isinstance(prior, str)
            else GivenPrior(A, as_denoiser(prior), likelihood, device)
        )
        self.operator, self.undetermined = self._method.operator, self._method.undetermined

    def expect(self, count: int) -> None:
        """Factorize A, and compile a layer, if ``count`` more signals will repay the wait."""
        if isinstance(self._method, NamedPrior):
            self._method.expect(count)

    @torch.no_grad()
    def __call__(
        self,
        y: TensorLike,
        noise_variance: float | None = None,
        *,
        weights: TensorLike | None = None,
    ) -> Recovery:
        """Recover each signal of y. A ``noise_variance`` is used as given, and never tuned."""
        if noise_variance is not None and as_tensor(noise_variance, "noise_variance").numel() > 1:
            raise InputError(
                "noise_variance must be one number. For a variance v of each measurement or of "
                "each signal, pass noise_variance=1 and weights=1 / v."
            )
        if noise_variance is not None:
            noise_variance = check_number("noise_variance", noise_variance, low=0)
        method, y = self._method, as_tensor(masked_as_nan(y), "y")
        recover = functools.partial(method.recover, noise_variance=noise_variance)
        with full_precision(y), full_precision(torch.empty(0, device=self.operator.device)):
            result = with_weights(
                recover, self.operator, y, weights, method.estimator, noise_variance
            )
        if noise_variance is not None:  # The layers work with no less than y's rounding error.
            result.noise_variance = torch.full_like(result.noise_variance, noise_variance)
        return result
