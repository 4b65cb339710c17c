"""A scalar prior on a signal's coefficients in a basis."""

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_matrix, check_vector
from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Estimate, Message, Posterior
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import TensorLike, abs2, matmul, to_double
from unrolled_vamp.core.values import FixedArray
from unrolled_vamp.priors.base import Prior


@register
class TransformedPrior(Denoiser):
    """The posterior mean of x = Σ (oₙ + cₙ) bₙ, where each cₙ is drawn from a scalar ``prior``.

    ``offset`` o is (N,). The rows bₙ of ``basis`` (N, N) are orthonormal; None is the identity.

    >>> from unrolled_vamp import Gaussian
    >>> shifted = TransformedPrior(Gaussian(), offset=[10.0, 20.0])
    >>> shifted(Message(torch.tensor([12.0, 20.0]), torch.ones(1))).value
    tensor([11., 20.])
    """

    tied = is_posterior_mean = True

    def __init__(self, prior: Prior, offset: TensorLike, basis: TensorLike | None = None) -> None:
        super().__init__()
        if not isinstance(prior, Prior):
            raise InputError(f"prior must be a scalar prior, not a {type(prior).__name__}.")
        self.prior, self.offset = prior, FixedArray(check_vector("offset", offset))
        self.is_complex = prior.is_complex or self.offset.is_complex
        self.basis = None
        if basis is not None:
            rows = to_double(check_matrix(basis))
            # Testing Bᴴ B = I on one vector costs N² operations, where the product would cost N³.
            probe = torch.arange(rows.shape[1], device=rows.device).sin().to(rows.dtype)
            if rows.shape != self.offset.shape * 2 or not torch.allclose(
                probe @ rows.mH @ rows, probe, atol=1e-4
            ):
                raise InputError("basis must have N orthonormal rows, for an offset of N entries.")
            self.basis = FixedArray(rows)
            self.is_complex |= rows.is_complex()

    @property
    def takes_entry_variances(self) -> bool:
        return self.basis is None

    def moments(self) -> tuple[Tensor, Tensor]:
        mean, variance = self.prior.moments()
        return self._signal(mean), variance

    def sample(self, count: int, generator: torch.Generator | int | None = None) -> Tensor:
        """Draw signals, shaped (count, N), from a CPU generator or a seed."""
        dtype = torch.complex64 if self.is_complex else torch.float32
        coefficients = self.prior.sample((count, *self.offset.shape), generator, dtype)
        return self._signal(coefficients.to(self.offset.value.device))

    def _signal(self, coefficients: Tensor) -> Tensor:
        """The x that has these coefficients c."""
        shifted = coefficients + self.offset.like(coefficients)
        return shifted if self.basis is None else matmul(shifted, self.basis.like(shifted))

    def forward(self, message: Message) -> Estimate:
        value, divergence = self.prior(self._in_basis(message))
        return Estimate(self._signal(value), divergence)

    def posterior(self, message: Message) -> Posterior:
        """The coefficients are independent given r, so entry i has the variance Σ vₙ |bₙᵢ|²."""
        value, variance = self.prior.posterior(self._in_basis(message))
        if self.basis is not None:
            variance = matmul(variance, abs2(self.basis.like(value)))
        return Posterior(self._signal(value), variance)

    def _in_basis(self, message: Message) -> Message:
        """The message about the coefficients c."""
        r = message.value
        if r.shape[-1:] != self.offset.shape:
            raise InputError(
                f"This prior is for signals of {self.offset.shape[0]} entries, not {r.shape[-1]}."
            )
        if self.basis is not None:
            r = matmul(r, self.basis.like(r).mH)
        return message._replace(value=r - self.offset.like(r))
