"""What y shows of an unknown noise variance, under a Gaussian or a mixture of Gaussians."""

from typing import Any

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from torch import Tensor

# σ² is sought between this share of y's mean square and all of it. The likelihood is smooth in
# log σ², so it is computed once a decade, and this matrix interpolates it to six points a decade.
_LEAST_SHARE, _NODES, _POINTS = 1e-9, np.linspace(0, 1, 10), np.linspace(0, 1, 55)
_SPLINE = CubicSpline(_NODES, np.eye(len(_NODES)))(_POINTS)
# The prior on an unknown log σ² grows as this power of σ². Where y gives only an upper limit, the
# posterior's median is then a sixteenth of that limit.
_PRIOR_EXPONENT = 0.25
# An estimate assumes this quantile of an unknown noise, since too little costs little, and too much
# smooths what was measured well. Chosen on spectra, heartbeats and simulated loads.
_CAUTIOUS_QUANTILE = 0.03
SCALE_PSEUDO_COUNT = 4
"""The belief that a signal has its component's scale counts as this many measurements."""


@torch.no_grad()
def find_noise(posterior: Any, scale: Tensor | float, least: Tensor) -> tuple[Tensor, ...]:
    """Three readings of each signal's σ² ≥ ``least``, which are far apart where y only bounds it.

        d = y − A μₖ ~ N(0, c Sₖ),    Sₖ = scale · A Cₖ Aᴴ + ρ I,    σ² = c ρ

    Each signal has its own factor c, so that one which varies more than the examples is not taken
    for a noisy one. Under an inverse gamma prior on c, y has Student's density. The estimate of x
    depends on ρ alone. The readings are a low quantile of ρ to estimate x with, the median of σ² to
    report, and its mean for error bars.
    """
    most = (posterior.energy / posterior.count).fmax(least)
    lowest, axes = (_LEAST_SHARE * most).maximum(least), (1,) * least.ndim
    nodes, ratios = (
        lowest * (most / lowest) ** least.new_tensor(grid).view(-1, *axes)
        for grid in (_NODES, _POINTS)
    )
    terms = posterior.likelihood_terms(nodes / scale)
    misfit, log_determinant = (torch.stack(each).to(least) for each in zip(*terms, strict=True))
    count = posterior.count + SCALE_PSEUDO_COUNT
    log_factor = ((misfit / scale + SCALE_PSEUDO_COUNT) / count).log()
    energy, log_factor = (
        torch.tensordot(least.new_tensor(_SPLINE), each, 1)
        for each in (log_determinant + count * log_factor, log_factor)
    )
    joint = posterior.weights.log().view(-1, *axes) - (1 if posterior.is_complex else 0.5) * energy
    shares = (joint.logsumexp(1) + _PRIOR_EXPONENT * ratios.log()).softmax(0)
    noises = (ratios * (joint.softmax(1) * log_factor.exp()).sum(1)).maximum(least)
    low, middle = ((shares.cumsum(0) < q).sum(0, True) for q in (_CAUTIOUS_QUANTILE, 0.5))
    return ratios.gather(0, low)[0], noises.gather(0, middle)[0], (shares * noises).sum(0)
