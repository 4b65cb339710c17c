"""A recording of any length, with gaps and noise, recovered window by window."""

import functools

import torch
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.runner import Runner
from unrolled_vamp.core.tensors import TensorLike, abs2, to_complex, to_precision
from unrolled_vamp.evaluation.assessment import assess_run
from unrolled_vamp.evaluation.calibration import Calibration
from unrolled_vamp.evaluation.outliers import is_suspect
from unrolled_vamp.evaluation.result import Assessment, Recovery
from unrolled_vamp.evaluation.simulation import spread_over
from unrolled_vamp.evaluation.verdict import RELIABLE_NMSE, Verdict, judge
from unrolled_vamp.evaluation.weighting import network_estimator, with_weights
from unrolled_vamp.networks.health import Health
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.networks.weights import check_weights
from unrolled_vamp.operators.transforms.mask import Mask
from unrolled_vamp.tasks.signals.learned import LearnedPrior
from unrolled_vamp.tasks.signals.recordings import as_samples
from unrolled_vamp.tasks.signals.windows import Windows

# An unknown noise variance is the median of those that are found in up to this many windows.
_NOISE_WINDOWS = 24


@torch.no_grad()
def fill(
    y: TensorLike,
    prior: object,
    noise_variance: float | None = None,
    weights: TensorLike | None = None,
    runner: Runner | None = None,
) -> Recovery:
    """Recover x from y = x + w, where NaN marks a gap: ``reconstruct(None, y, prior=prior)``.

    y is shaped (*batch, *prior.shape), but its last axis may have any length. It is cut into
    windows that overlap by half. Their estimates and variances are averaged under a taper, which
    hides the seams. Outliers are set aside. Beyond y and the results, the memory does not grow with
    that length.

    >>> from unrolled_vamp import VectorMixture
    >>> constant = VectorMixture.from_covariances([1.0], torch.zeros(1, 4), torch.ones(1, 4, 4))
    >>> y = torch.tensor([2.0, 2, torch.nan, 2, 2, torch.nan, 2])
    >>> fill(y, LearnedPrior(constant), 1e-6).estimate.round()
    tensor([2., 2., 2., 2., 2., 2., 2.])
    """
    if not isinstance(prior, LearnedPrior):
        raise InputError("With no operator, y is the signal itself. Give a prior from learn_prior.")
    y = as_samples(y)
    y = to_complex(y) if prior.is_complex else to_precision(y, y)
    _check_shape(y, prior.shape)
    weights = check_weights(1.0 if weights is None else weights, y) * ~y.isnan()
    if prior.standardized is None:
        return _fill(y, weights, prior, noise_variance, runner or Runner())
    scales = weights.new_tensor(prior.scales).unsqueeze(1)
    # A noise that is not given is taken to be the same share of each channel.
    own = weights if noise_variance is None else weights * scales.square()
    result = _fill(y / scales, own, prior.standardized, noise_variance, runner or Runner())
    result.estimate *= scales
    result.variance *= scales.square()
    result.weights /= scales.square()
    error, energy = result.variance.sum((-2, -1)), abs2(result.estimate).sum((-2, -1))
    result.predicted_nmse = error / (error + energy)
    return result


def _fill(
    y: Tensor, weights: Tensor, prior: LearnedPrior, noise_variance: float | None, runner: Runner
) -> Recovery:
    """:func:`fill` for checked arguments, in the units of this prior."""
    windows = Windows(y, weights, prior.shape)
    operator = Mask(torch.ones(prior.shape)).to(y.device)
    operator.has_sensors = False  # A sample's place in its window says nothing of its noise.
    # A prior's start widens the variances in the gaps, and independent entries need none.
    calibration = Calibration() if prior.has_start or prior.takes_entry_variances else None
    linear = prior.linear()

    def assessed(
        model: LearnedPrior, noise: float | None, y: Tensor, w: Tensor | None
    ) -> Assessment:
        net = VAMP(None, model, self_tuning=noise is None).to(y.device)
        problem = net.make_problem(y, operator, noise, weights=w)
        return assess_run(net, net.run(problem), calibration)

    def screened(places: Tensor) -> tuple[Tensor, Tensor]:
        """The windows at these places, and their weights with 0 at outliers.

        A fit that is told little noise passes through a spike, so here each window's noise is
        found. The cheap linear estimate picks the windows that the prior then searches.
        """
        values, w = windows.cut(places)
        if prior.takes_entry_variances:  # Among independent samples, no outlier stands out.
            return values, w
        first = assessed(linear, None, values, w)
        found = first.noise_variance.unsqueeze(-1)
        rows = is_suspect(operator, values, w, first.estimate, None, found)
        if (rows := rows | (first.verdict == Verdict.OUTLIERS)).any():
            search = network_estimator(VAMP(None, prior).to(y.device), operator)
            tuned = functools.partial(assessed, prior, None)
            w[rows] = with_weights(tuned, operator, values[rows], w[rows], search).weights
        return values, w

    if noise_variance is None:
        some = spread_over(windows.places, min(_NOISE_WINDOWS, len(windows.places)))
        results = (assessed(prior, None, *screened(places)) for places in windows.chunks(some))
        noise_variance = float(torch.cat([each.noise_variance for each in results]).median())

    def recover(places: Tensor) -> tuple[Tensor, ...]:
        values, w = screened(places)
        result = assessed(prior, noise_variance, values, w)
        estimate, variance = result.estimate, result.variance
        if prior.takes_entry_variances and (moments := prior.moments()):
            # Independent entries say nothing of each other, so a gap keeps the prior's moments.
            mean, spread = (to_precision(moment, variance) for moment in moments)
            estimate = estimate.where(w > 0, mean.expand(prior.length).reshape(prior.shape))
            variance = variance.where(w > 0, spread)
        return estimate, variance, windows.cut(places)[1] - w

    parts = windows.chunks(windows.places)
    for places, fields in zip(parts, runner.map(recover, parts), strict=True):
        windows.add(places, *(field.to(y.device) for field in fields))
    if len(windows.empty):  # In a gap that holds whole windows, only the prior is left.
        draws = prior.sample(_NOISE_WINDOWS, generator=0).to(y)
        level = draws.mean((0, -1), keepdim=True)
        spread = abs2(draws - level).mean((0, -1), keepdim=True)
        windows.add(windows.empty, level, spread, 0 * spread)
    estimate, variance, lowered = windows.averages()
    # Of two windows that disagree on an outlier, the one with the greater taper decides.
    kept = weights.where(lowered <= weights / 2, 0)
    # Whatever a denoiser claims, a measured sample is known to within its noise. A gap gives NaN.
    variance = variance.fmin(noise_variance / kept + abs2(estimate - y))
    return _recovery(estimate, variance, weights, kept, prior, noise_variance)


def _check_shape(y: Tensor, shape: tuple[int, ...]) -> None:
    if y.ndim < len(shape) or y.shape[-len(shape) : -1] != shape[:-1]:
        raise InputError(
            f"The recording has shape {tuple(y.shape)}, but this prior takes "
            f"({', '.join(map(str, [*shape[:-1], 'samples']))}), with time along the last axis."
        )


def _recovery(
    estimate: Tensor,
    variance: Tensor,
    given: Tensor,
    kept: Tensor,
    prior: LearnedPrior,
    noise: float,
) -> Recovery:
    """The result, with one verdict for each whole recording. ``given`` and ``kept`` are weights."""
    axes = len(prior.shape)
    fields = variance, abs2(estimate), abs2(estimate - estimate.mean(-1, keepdim=True))
    error, energy, variation = (field.flatten(-axes).sum(-1) for field in fields)
    never = torch.zeros_like(error, dtype=torch.bool)
    # A sensor's offset, such as that of an air pressure, must not make any error look small.
    health, allowed = Health(~energy.isfinite(), never, never), RELIABLE_NMSE * variation
    predicted, verdict = judge(error, energy, ~never, health, allowed=allowed)
    unknown = variance.new_full((), torch.nan).expand(variance.shape)
    return Recovery(
        estimate=estimate,
        variance=variance,
        predicted_nmse=predicted,
        verdict=verdict,
        noise_variance=torch.full_like(error, noise),
        weights=kept,
        missing=(given == 0).flatten(-axes).sum(-1),
        set_aside=(kept < given).flatten(-axes).sum(-1),
        iterations=torch.full_like(verdict, prior.depth),
        undetermined=None,
        inclusion=unknown,
        unbiased=unknown,
        standard_error=unknown,
    )
