"""The check, when an AMP network is built, of whether AMP diverges on its matrix."""

import math

import torch

from unrolled_vamp.core.tensors import abs2, seeded
from unrolled_vamp.denoisers.shrinkers import SoftThreshold
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.diagnosis import iid_mismatch
from unrolled_vamp.operators.random.lazy import LazyEntries, LazyHaar
from unrolled_vamp.priors.bernoulli_gaussian import BernoulliGaussian

# The size of the trial run, chosen by experiment: enough for divergence to show, and still quick.
_TRIAL_SIGNALS, _TRIAL_DEPTH = 6, 25
# The textbook's failures grow past y itself. With a variance for each entry, the fitted σ² takes a
# failure for noise and keeps it bounded. The trial has no noise, so a working run leaves far less.
_UNEXPLAINED = 0.01


def amp_warning(operator: Operator, is_uneven: bool = False) -> str | None:
    """Why AMP is likely to diverge: a singular value is too large, or a short trial diverged.

    Uneven entries spread the singular values, which does no harm if each entry has a variance.
    ``is_uneven`` says that it has, and then only the trial counts.

    >>> from unrolled_vamp import Dense, Haar
    >>> "VAMP" in amp_warning(Dense(Haar(100, 200, condition_number=10).sample()))
    True
    """
    may_compare = not (operator.batch_shape or is_uneven)
    reason = iid_mismatch(operator, outliers_only=True) if may_compare else None
    # A lazy matrix remembers every product, so it gets no trial.
    may_try = not (operator.batch_shape or isinstance(operator, LazyEntries | LazyHaar))
    if reason is None and may_try and _trial_diverges(operator, is_uneven):
        reason = "it did so on a trial with very sparse signals"
    return reason and (
        f"AMP is likely to diverge on this matrix: {reason}. Use VAMP, which takes any spectrum, "
        "or reconstruct(A, y)."
    )


@torch.no_grad()
def _trial_diverges(operator: Operator, is_uneven: bool) -> bool:
    """Whether AMP leaves too much of y unexplained, on most of a few easy signals."""
    from unrolled_vamp.networks.amp import AMP  # Its constructor calls this module.

    ratio, shape = operator.rows / operator.columns, (_TRIAL_SIGNALS, *operator.input_shape)
    generator = seeded(0, "trial")
    x = torch.randn(shape, generator=generator, dtype=torch.float64)
    x *= torch.rand(shape, generator=generator) < (density := 0.1 * min(ratio, 1))
    y = operator.product(x.to(operator.device))
    # The best threshold is about 1.14 at M/N = 1/2, and grows as √log(N/M) with fewer rows.
    threshold = max(1.14, 1.2 * math.sqrt(max(0, -math.log(ratio))))
    denoiser = BernoulliGaussian(density) if is_uneven else SoftThreshold(threshold)
    net = AMP(None, denoiser, _TRIAL_DEPTH, tied=True, balance=is_uneven)
    *_, estimate = net.to(operator.device).estimates(y, operator)
    misfit = operator.sum_measurements(abs2(y - operator.product(estimate)))
    allowed = operator.sum_measurements(abs2(y)) * (_UNEXPLAINED if is_uneven else 1)
    return 2 * int((misfit <= allowed).sum()) < _TRIAL_SIGNALS
