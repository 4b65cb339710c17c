"""Denoisers that take a signal's entries, or its coefficients, as independent."""

from collections.abc import Iterator

from torch import Tensor

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.tensors import matmul
from unrolled_vamp.denoisers.transformed import TransformedPrior
from unrolled_vamp.tasks.signals.training.covariances import mean_signal, stationary_bases
from unrolled_vamp.training.scalar_priors import fit_prior, median


def separable_denoisers(signals: Tensor) -> Iterator[tuple[str, Denoiser]]:
    """Named denoisers that take the entries, or the coefficients in some basis, as independent."""
    mean, offset = mean_signal(signals), median(signals)
    if (mean == mean[0]).all() or (offset == offset[0]).all():
        yield "scalar prior", fit_prior(signals)
    else:
        yield "scalar prior", TransformedPrior(fit_prior(signals - offset), offset)
    for name, basis in stationary_bases(signals):
        coefficients = matmul(signals, basis.mH)
        offset = median(coefficients)
        prior = fit_prior(coefficients - offset)
        if len(prior.components().weights) > 1:
            yield f"scalar prior in the {name} basis", TransformedPrior(prior, offset, basis)
