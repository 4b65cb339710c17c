"""``reconstruct`` under a prior that is given by name, for any weights and any batch."""

from typing import Any

import torch
from scipy.sparse.linalg import aslinearoperator
from torch import Tensor

from unrolled_vamp.core.checks import check_names
from unrolled_vamp.core.chunks import chunk_size
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.progress import shown
from unrolled_vamp.core.tensors import TensorLike
from unrolled_vamp.evaluation.outliers import Estimator
from unrolled_vamp.evaluation.result import Recovery, gathered
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.networks.weights import row_gains
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.convert import as_matrix
from unrolled_vamp.operators.matrices.matrix import Matrix
from unrolled_vamp.operators.matrices.sparse import Sparse
from unrolled_vamp.operators.matrix_free import MatrixFree
from unrolled_vamp.operators.random.ensembles import Ensemble
from unrolled_vamp.operators.streamed import Streamed
from unrolled_vamp.tasks.sparse.attempts import PRIORS
from unrolled_vamp.tasks.sparse.bases import Atoms
from unrolled_vamp.tasks.sparse.cost import is_small, repays_factorization
from unrolled_vamp.tasks.sparse.design import as_equations
from unrolled_vamp.tasks.sparse.equations import Equations
from unrolled_vamp.tasks.sparse.fitted_prior import FittedPrior, positive_median

# Up to this many different sets of weights in a batch, each gets a factorization of its own.
_MOST_FACTORIZATIONS = 3
_FEW_CHUNKS = 4  # So many take a few seconds, and get no progress bar.


class NamedPrior:
    """Hands each group of signals to a :class:`FittedPrior` for √w · A.

    It takes the arguments of :class:`Reconstructor`. ``matrix`` holds A's equations once it is
    worth factorizing them, and is None until then.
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
        self.operator = operator = _as_operator(A, device)
        if operator.equations > operator.rows and likelihood and not likelihood.keeps_parts:
            raise InputError("With this likelihood, pass real x's complex matrix as a plain array.")
        self.prior, self.likelihood, self._device, self._signals = prior, likelihood, device, 0
        self._is_random = isinstance(A, Ensemble) or operator.isotropic
        self._gains = torch.ones(operator.equations, dtype=torch.float64, device=operator.device)
        self.atoms = None if basis is None else Atoms(basis, operator.input_shape)
        self.matrix: Tensor | None = None
        self._prepare(is_small(operator.equations, operator.columns))
        self.undetermined: Tensor | None = self.unweighted.design.undetermined
        self.chunk_size = chunk_size(max(operator.rows, operator.columns), operator.device)
        # Among x's own samples, a fitted prior cannot tell an outlier from a pulse in x.
        is_sampled = self.unweighted.is_sampled
        self.estimator: Estimator | None = None if likelihood or is_sampled else self._estimate

    def _prepare(self, factorizes: bool) -> None:
        """Make the fit for signals without weights, with A's entries or without."""
        if factorizes:
            operator = self.operator
            entries = as_matrix(operator.entries if isinstance(operator, Matrix) else operator)
            self.matrix = as_equations(entries, operator).to(self._device)
            if self.likelihood and self.likelihood.evens_rows:
                gains = row_gains(self.matrix)
                self._gains = self._gains if gains is None else gains.to(self._gains)
        self.unweighted = self._fit(self._gains)
        self._latest = self._gains, self.unweighted

    def _fit(self, gains: Tensor) -> FittedPrior:
        equations, matrix = Equations(self.operator, gains, self.atoms), self.matrix
        if matrix is not None and (gains != 1).any():
            matrix = (gains.unsqueeze(1).to(matrix.real) * matrix)[gains.to(matrix.device) > 0]
        return FittedPrior(equations, matrix, self.prior, self.likelihood, self._is_random)

    def expect(self, count: int) -> None:
        """Factorize A, and compile a layer, if the signals so far and ``count`` more repay it."""
        design, signals = self.unweighted.design, self._signals + count
        if self.matrix is None and repays_factorization(self.operator, design, signals):
            self._prepare(True)
        self.unweighted.expect(count)

    def recover(self, y: Tensor, weights: Tensor | None, noise_variance: float | None) -> Recovery:
        """The result for y, shaped (*batch, *operator.output_shape), and weights shaped as y."""
        batch, y = y.shape[: -len(self.operator.output_shape)], self._equations(y)
        self.expect(len(y))
        self._signals += len(y)
        groups = [torch.arange(len(y), device=y.device)]
        if weights is not None:
            weights = self._equations(weights * (1 + 1j)).real
            patterns, kinds = weights.unique(dim=0, return_inverse=True)
            design = self.unweighted.design
            can_share = design.is_factorized and not (design.suits_amp or self.likelihood)
            if len(patterns) <= _MOST_FACTORIZATIONS or not can_share:
                groups = [groups[0][kinds == kind] for kind in range(len(patterns))]
        jobs = []
        for group in groups:
            shared = None if weights is None else positive_median(weights[group], 0)[0]
            jobs += [(chunk, shared) for chunk in group.split(self.chunk_size)]
        results = [
            self._weighted(
                y[chunk], weights if weights is None else weights[chunk], shared, noise_variance
            )
            for chunk, shared in shown(jobs, "Reconstructing", len(jobs), len(jobs) > _FEW_CHUNKS)
        ]
        return gathered(results, torch.cat(groups).argsort().view(batch))

    def _weighted(
        self, y: Tensor, weights: Tensor | None, shared: Tensor | None, noise_variance: float | None
    ) -> Recovery:
        """The result with the ``shared`` weights put into the matrix, and the rest beside it."""
        y, gains, fit, own = y * self._gains.to(y.real), self._gains, self.unweighted, None
        if weights is not None and shared is not None:
            roots, likelihood = shared.sqrt(), self.likelihood
            y = y * roots if likelihood is None else likelihood.with_gains(y, roots)
            gains, own = gains * roots.to(gains), (weights / shared)[:, shared > 0]
        if not gains.equal(self._gains):
            if not gains.equal(self._latest[0]):
                self._latest = gains, self._fit(gains)
            fit = self._latest[1]
        own = None if own is None or (own == 1).all() else own
        return fit.recover(y[:, gains.to(y.device) > 0], own, noise_variance)

    def _estimate(self, y: Tensor, weights: Tensor, _: Tensor) -> Tensor:
        """x̂ for the search for outliers. It finds the noise itself."""
        rows, weights = self._equations(y), self._equations(weights * (1 + 1j)).real
        if self.unweighted.design.suits_amp:  # AMP takes weights only as a part of the matrix.
            roots = weights.sqrt()
            estimates = [
                self._fit(gains.to(self._gains)).robust_estimate(row[None, gains > 0], None)
                for row, gains in zip(rows * roots, roots, strict=True)
            ]
        else:
            chunks = rows.split(self.chunk_size), weights.split(self.chunk_size)
            estimates = list(map(self.unweighted.robust_estimate, *chunks))
        return torch.cat(estimates).to(y.device)

    def _equations(self, y: Tensor) -> Tensor:
        return self.operator.as_equations(y).reshape(-1, self.operator.equations)


def _as_operator(A: Any, device: torch.device | str | None) -> Operator:
    """A as an operator that is not factorized. A large array is not copied either."""
    if isinstance(A, Operator):
        if A.batch_shape:
            raise InputError(
                "The matrix A holds one matrix for each signal, but this takes one for all."
            )
        return A
    A = A if hasattr(A, "shape") and not hasattr(A, "iloc") else as_matrix(A)
    if len(A.shape) != 2 or is_small(*A.shape):
        return Matrix(as_matrix(A).to(device))
    if hasattr(A, "matvec"):  # A PyLops operator's signals stay flat, as those of a small one do.
        return MatrixFree.wrap(aslinearoperator(A))
    A = A.detach().to(device) if isinstance(A, Tensor) else A
    is_sparse = hasattr(A, "tocoo") or getattr(A, "layout", torch.strided) != torch.strided
    return (Sparse(A) if is_sparse else Streamed(A)).to(device)
