"""``reconstruct`` under a prior that is given by name, for any weights and any batch."""

import functools
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_names
from unrolled_vamp.core.chunks import chunk_size
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import TensorLike
from unrolled_vamp.evaluation.outliers import Estimator
from unrolled_vamp.evaluation.result import Recovery, gathered
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.networks.weights import row_gains
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.convert import as_matrix
from unrolled_vamp.operators.matrices.matrix import Matrix
from unrolled_vamp.operators.random.ensembles import Ensemble
from unrolled_vamp.tasks.sparse.attempts import PRIORS
from unrolled_vamp.tasks.sparse.bases import basis_matrix
from unrolled_vamp.tasks.sparse.design import as_equations
from unrolled_vamp.tasks.sparse.fitted_prior import FittedPrior, positive_median

# Up to this many different sets of weights in a batch, each gets a factorization of its own.
_MOST_FACTORIZATIONS = 3


class NamedPrior:
    """Forms A, and hands each group of signals to a :class:`FittedPrior` for √w · A.

    It takes the arguments of :class:`Reconstructor`.
    """

    def __init__(
        self,
        A: Any,
        prior: str,
        basis: str | TensorLike | None,
        likelihood: Likelihood | None,
        device: torch.device | str | None,
    ) -> None:
        check_names("prior", [prior], PRIORS)
        matrix = as_matrix(A).to(device)
        self.operator = operator = A if isinstance(A, Operator) else Matrix(matrix)
        parts = operator.equations // operator.rows
        if parts > 1 and likelihood and not likelihood.keeps_parts:
            raise InputError("With this likelihood, pass real x's complex matrix as a plain array.")
        self.matrix, self.likelihood = as_equations(matrix, operator), likelihood
        shape = operator.input_shape
        self._fit = functools.partial(
            FittedPrior,
            shape=shape,
            prior=prior,
            basis=None if basis is None else basis_matrix(basis, shape).to(matrix.device),
            likelihood=likelihood,
            parts=parts,
            rounding=torch.finfo(matrix.dtype).eps,
            is_random=isinstance(A, Ensemble) or getattr(A, "isotropic", False),
        )
        self._row_gains = row_gains(self.matrix) if likelihood and likelihood.evens_rows else None
        if self._row_gains is not None:
            self.matrix = self._row_gains.unsqueeze(1) * self.matrix
        self.unweighted = self._fit(self.matrix)
        self._latest = self.matrix.new_empty(0), self.unweighted  # Gains, and the fit under them.
        self.undetermined: Tensor | None = self.unweighted.design.undetermined
        self.chunk_size = chunk_size(max(matrix.shape), matrix.device)
        # Among x's own samples, a fitted prior cannot tell an outlier from a pulse in x.
        is_sampled = self.unweighted.is_sampled
        self.estimator: Estimator | None = None if likelihood or is_sampled else self._estimate

    def recover(self, y: Tensor, weights: Tensor | None, noise_variance: float | None) -> Recovery:
        """The result for y, shaped (*batch, *operator.output_shape), and weights shaped as y."""
        batch, y = y.shape[: -len(self.operator.output_shape)], self._equations(y)
        y = y if self._row_gains is None else y * self._row_gains.to(y.real)
        rows = torch.arange(len(y), device=y.device)
        if weights is None:
            self.unweighted.expect(len(y))
            chunks = y.split(self.chunk_size)
            results = [self.unweighted.recover(chunk, None, noise_variance) for chunk in chunks]
            return gathered(results, rows.view(batch))
        weights = self._equations(weights * (1 + 1j)).real
        patterns, kinds = weights.unique(dim=0, return_inverse=True)
        groups = [rows[kinds == kind] for kind in range(len(patterns))]
        if len(patterns) > _MOST_FACTORIZATIONS and self.likelihood is None:
            groups = [rows]
        results = []
        for group in groups:
            shared = positive_median(weights[group], 0)[0]
            results += [
                self._weighted(y[chunk], weights[chunk], shared, noise_variance)
                for chunk in group.split(self.chunk_size)
            ]
        return gathered(results, torch.cat(groups).argsort().view(batch))

    def _weighted(
        self, y: Tensor, weights: Tensor, shared: Tensor, noise_variance: float | None
    ) -> Recovery:
        """The result with the ``shared`` weights put into the matrix, and the rest beside it."""
        gains, kept, fit = shared.sqrt().to(self.matrix.device), shared > 0, self.unweighted
        y = (
            y * shared.sqrt()
            if self.likelihood is None
            else self.likelihood.with_gains(y, shared.sqrt())
        )
        if (gains != 1).any():
            if not gains.equal(self._latest[0].real):
                self._latest = gains, self._fit((gains.unsqueeze(1) * self.matrix)[gains > 0])
            fit = self._latest[1]
        own = weights[:, kept] / shared[kept]
        return fit.recover(y[:, kept], None if (own == 1).all() else own, noise_variance)

    def _estimate(self, y: Tensor, weights: Tensor, _: Tensor) -> Tensor:
        """x̂ for the search for outliers. It finds the noise itself, and factorizes nothing."""
        fields = self._equations(y), self._equations(weights * (1 + 1j)).real
        chunks = zip(*(field.split(self.chunk_size) for field in fields), strict=True)
        return torch.cat([self.unweighted.robust_estimate(*chunk) for chunk in chunks]).to(y.device)

    def _equations(self, y: Tensor) -> Tensor:
        return self.operator.as_equations(y).reshape(-1, len(self.matrix))
