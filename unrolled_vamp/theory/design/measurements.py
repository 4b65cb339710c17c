"""How many measurements a target error needs."""

import bisect
from collections.abc import Callable

import torch

from unrolled_vamp.core.checks import check_count, check_number
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import TensorLike
from unrolled_vamp.networks.base import Network
from unrolled_vamp.operators.random.ensembles import Ensemble, IIDGaussian, RowOrthogonal
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.theory.evolution.noise import Noise
from unrolled_vamp.theory.evolution.recursion import state_evolution

_MOST_ROWS_PER_COLUMN = 8  # The search gives up at this M/N.


class TargetOutOfReach(InputError):
    """No number of measurements gives the error that was asked for."""


@torch.no_grad()
def fewest_measurements(
    net: Network,
    prior: Prior | TensorLike,
    columns: int,
    target_db: float,
    noise_variance: Noise | None = None,
    ensemble: Callable[[int, int], Ensemble] = IIDGaussian,
    errors: dict[int, float] | None = None,
) -> int:
    """The least M at which the network's predicted NMSE is at most ``target_db``.

    It bisects on state evolution, so the answer is for the typical signal: about half of the
    runs at a finite N fall short.

    Args:
        prior: the true prior, or true signals shaped (count, N).
        columns: N.
        ensemble: ``ensemble(M, N)`` gives the kind of matrix.
        errors: a dictionary to fill with the NMSE in dB at each M that is tried.

    >>> from unrolled_vamp import VAMP, BernoulliGaussian
    >>> prior = BernoulliGaussian(density=0.1)
    >>> fewest_measurements(VAMP(None, prior, 2e-5, depth=10), prior, 500, target_db=-40)
    167
    """
    target_db = check_number("target_db", target_db)
    most = check_count("columns", columns, high=2**26)
    # There are at most N orthogonal rows, and simulating an exact network is slow at a large M.
    most *= 1 if ensemble is RowOrthogonal else 2 if net.is_exact else _MOST_ROWS_PER_COLUMN
    errors = {} if errors is None else errors

    def error_db(rows: int) -> float:
        prediction = state_evolution(net, prior, noise_variance, ensemble(rows, columns))
        return errors.setdefault(rows, float(prediction.nmse_db[-1]))

    # Most problems need fewer rows than columns, so look there first.
    for low, high in ((1, columns), (columns, most)):
        if (best := error_db(high)) <= target_db:
            return bisect.bisect(range(high), False, low, key=lambda m: error_db(m) <= target_db)
    raise TargetOutOfReach(
        f"Even {most:,} measurements give only {best:.1f} dB, not {target_db:g} dB. It takes less "
        "noise, more layers or a better denoiser."
    )
