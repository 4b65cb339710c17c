"""The two entries that learn from a user's data, and the training run that they share."""

from __future__ import annotations

from typing import Any, Unpack

import torch
from rich.console import Console
from torch import nn

from unrolled_vamp.core.checks import check_count
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import TensorLike, as_tensor, full_precision
from unrolled_vamp.networks.parts import MAX_DEPTH
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.tasks.signals.learned import LearnedPrior
from unrolled_vamp.tasks.signals.neural import NeuralDenoiser
from unrolled_vamp.tasks.signals.own_module import StandardizedModule
from unrolled_vamp.tasks.signals.recordings import training_windows
from unrolled_vamp.tasks.signals.training.blind import learn_from_measurements
from unrolled_vamp.tasks.signals.training.choice import choose_prior
from unrolled_vamp.tasks.signals.training.denoising import (
    PosteriorLoss,
    batch_size,
    posterior_stage,
)
from unrolled_vamp.tasks.signals.training.examples import TIE_DB, Examples
from unrolled_vamp.tasks.signals.training.gaussians import fit_gaussian
from unrolled_vamp.tasks.signals.training.tuning import tune
from unrolled_vamp.training.fitting import FitOptions, Run, fit, preparing
from unrolled_vamp.training.losses import Reconstruction
from unrolled_vamp.training.stages import Stage

# The dampings that are tried with a scalar prior, chosen by experiment. No damping is not among
# them: VAMP then fails on a few signals in a thousand, which a held-out set is too small to show.
_DAMPINGS = (0.85, 0.6)
# The training of a scalar prior's network, which has few parameters. Chosen by experiment.
_SCALAR_STEPS, _SCALAR_LEARNING_RATE = 100, 1e-2


def learn_prior(
    examples: TensorLike | None = None,
    *,
    channels: bool = False,
    model: nn.Module | None = None,
    recording: TensorLike | None = None,
    window: int | None = None,
    measurements: TensorLike | None = None,
    operator: Any = None,
    noise_variance: float | None = None,
    steps: int | None = None,
    verbose: bool | None = None,
    **options: Unpack[FitOptions],
) -> LearnedPrior:
    """Learn a prior p(x) from ``examples`` (count, *shape), to use as ``VAMP(A, prior, σ²)``.

    A signal has one to three axes. Held-out examples decide between a Gaussian, a scalar prior, a
    Gaussian mixture over whole signals and a CNN. ``prior.recipe`` says which was chosen, and how
    well it did.

    Args:
        channels: whether each signal has a further, first axis of channels, such as leads or
            colours. Every channel may depend on every other, whatever their order.
        model: your own module, as :class:`ModuleDenoiser` calls it, in place of that choice. A copy
            is trained, on signals less the examples' mean and over their deviation.
        recording: in place of examples, one long signal (samples,) or (channels, samples). It is
            cut into windows, leaving out those that hold NaN. The last stretch is held out.
        window: the number of samples in each of those windows.
        measurements: y = A x + w, shaped (count, M). Without examples the prior is learned from
            these alone, and the signals must be stationary or have independent entries.
        operator: the A of those measurements. Together with examples, it gives the prior of the
            network that :func:`train_automatically` trains.
        noise_variance: the variance σ² of w, if it is known.
        steps: the number of optimizer steps for the CNN.
        verbose: whether to print each model's error and the choice; by default, with ``progress``.
        options: as for :func:`fit`, such as ``folder``, ``resume`` and ``seed``.

    >>> import unrolled_vamp as uvamp
    >>> x = uvamp.BernoulliGaussian(0.1).sample((101, 100), generator=0)
    >>> prior = learn_prior(x[1:], progress=False)
    >>> net = uvamp.VAMP(uvamp.IIDGaussian(50, 100), prior, 1e-6)
    >>> prior.recipe["choice"], bool((net(net.operator(x[0])) - x[0]).norm() < 0.01)
    ('scalar prior', True)
    """
    if (recording is None) != (window is None) or not (recording is None or examples is None):
        raise InputError("recording and window go together, and in place of examples.")
    signals = examples if recording is None else recording
    run = learning_run(
        signals,
        measurements,
        operator,
        noise_variance,
        steps,
        verbose,
        options,
        channels=channels,
        window=window,
        module=model,
        tunes=False,
    )
    prior = getattr(run.network, "denoiser", run.network)
    prior.recipe = run.network.recipe
    return prior.requires_grad_(False).eval()


def train_automatically(
    matrix: Any,
    signals: TensorLike,
    noise_variance: float | None,
    measurements: TensorLike | None = None,
    *,
    depth: int | None = None,
    steps: int | None = None,
    verbose: bool | None = None,
    **options: Unpack[FitOptions],
) -> Run:
    """Train a VAMP network for y = A x + w, from A (M, N) and example ``signals`` (count, N).

    This is :func:`learn_prior` with an operator: the candidate priors are judged by their error
    under A, and the result holds the whole network, as ``run.network``. That network is then tuned
    to A by a :class:`TunedReadout`, if that lowers its error on the held-out signals.

    Args:
        noise_variance: the variance σ² of w; None to estimate it from ``measurements``.
        measurements: the signals' real y, shaped (count, M); by default y is simulated.
        depth: the number of layers. The linear estimator and the mixture are exact in one.
        steps: the number of optimizer steps for the prior, and the most for tuning.
        verbose: whether to print each model's error and the choice; by default, with ``progress``.
        options: as for :func:`fit`.

    >>> import unrolled_vamp as uvamp
    >>> x = uvamp.BernoulliGaussian(0.1).sample((100, 100), generator=0)
    >>> A = uvamp.IIDGaussian(50, 100).sample()
    >>> run = train_automatically(A, x, 1e-4, steps=2, progress=False)
    >>> run.network.recipe["choice"], run.nmse_db[-1] < -30
    ('scalar prior', True)
    """
    return learning_run(
        signals, measurements, matrix, noise_variance, steps, verbose, options, depth
    )


def learning_run(
    signals: TensorLike | None,
    measurements: TensorLike | None,
    operator: Any,
    noise_variance: float | None,
    steps: int | None,
    verbose: bool | None,
    options: FitOptions,
    depth: int | None = None,
    channels: bool = False,
    window: int | None = None,
    module: nn.Module | None = None,
    tunes: bool = True,
) -> Run:
    """Choose a prior and train it. The arguments are those of the two functions above.

    The run's ``network`` is a VAMP network if there are both signals and an operator. Otherwise it
    is the prior itself. With a ``window``, the signals are one recording. ``tunes`` says whether a
    network is then tuned to its matrix.
    """
    depth = None if depth is None else check_count("depth", depth, high=MAX_DEPTH)
    steps = None if steps is None else check_count("steps", steps, high=10**9)
    seed = check_count("seed", options.get("seed", 0), low=0, high=2**63 - 1)
    has_data = signals is not None or measurements is not None
    needs_operator = measurements is not None or noise_variance is not None
    if not has_data or needs_operator != (operator is not None):
        raise InputError(
            "Give either examples alone, or examples with an operator and its noise_variance, or "
            "measurements with their operator."
        )
    if module is not None and signals is None:
        raise InputError("A model of your own needs examples to be trained on.")
    verbose = options.get("progress", True) if verbose is None else verbose
    device = options.get("device")
    with (
        preparing(options) as is_first_process,
        full_precision(torch.empty(0)),
        full_precision(torch.empty(0, device=device)),
    ):
        say = Console(stderr=True, quiet=not (verbose and is_first_process), highlight=False).print
        if signals is None:
            return learn_from_measurements(
                measurements, operator, noise_variance, steps, say, options
            )
        reach = None
        if window is not None:
            signals, reach = training_windows(signals, window)
            channels = signals.ndim == 3
        examples = Examples(operator, signals, noise_variance, measurements, seed, channels, reach)
        in_own_units = None
        if (
            window is not None
            and operator is None
            and (scales := examples.uneven_scales()) is not None
        ):
            say("The channels differ greatly in size, so each is scaled to one variance.")
            in_own_units = examples.as_prior(fit_gaussian(examples))
            in_own_units.scales = scales.tolist()
            signals = as_tensor(signals) / scales.unsqueeze(1)
            examples = Examples(None, signals, None, None, seed, channels, reach)
        linear, best = choose_prior(examples, steps, device, say, depth != 1, module)
        prior, model = best.prior, best.prior.model
        stages = []
        if isinstance(model, NeuralDenoiser | StandardizedModule):
            recovered = len(examples.held_out.x) * examples.has_matrix
            stages = [posterior_stage(model, steps, 1.0, examples.grid[0], recovered)]
        options["notes"] = {"choice": best.name, **(options.get("notes") or {})}
        if operator is None:
            data, loss = (
                examples.for_denoiser(bool(stages)),
                PosteriorLoss(channels=examples.grid[0]),
            )
            prior = examples.in_precision(prior)
            if in_own_units is not None:
                in_own_units.standardized, prior = prior, in_own_units
            return fit(prior, data, stages, validate_by=loss, **options)
        if prior.has_start:
            depth = 1 if prior.is_exact else depth
            net = VAMP(examples.operator, prior, examples.noise_variance, depth, learn="denoiser")
        else:
            net, batch = _scalar_network(examples, prior, depth), batch_size(prior.length, least=4)
            count = steps or _SCALAR_STEPS
            stages = [Stage(steps=count, batch_size=batch, learning_rate=_SCALAR_LEARNING_RATE)]
        options["notes"] = {"linear_nmse_db": round(linear.error, 1), **(options["notes"] or {})}
        gaussian: Any = linear.prior.model
        return fit(
            examples.in_precision(net),
            examples.data,
            stages,
            validate_by=Reconstruction(),
            finish=(lambda _: tune(net, examples, gaussian, steps, device, say)) if tunes else None,
            **options,
        )


def _scalar_network(examples: Examples, prior: LearnedPrior, depth: int | None) -> VAMP:
    """VAMP for a scalar prior, with the lightest damping and fewest layers that tie the best."""

    def network(layers: int, damping: float) -> VAMP:
        operator, noise = examples.operator, examples.noise_variance
        return VAMP(operator, prior, noise, layers, learn=("denoiser", "noise"), damping=damping)

    trials = [
        (error, layers, damping)
        for damping in _DAMPINGS
        for layers, error in enumerate(examples.errors(network(depth or prior.depth, damping)), 1)
        if depth in (None, layers)
    ]
    least = min(trials)[0]
    _, layers, damping = next(trial for trial in trials if trial[0] <= least + TIE_DB)
    # The slowest of many signals needs far more layers than the slowest of the few held-out ones,
    # so the depth is doubled. Without noise the error keeps falling for longer, so it is tripled.
    return network(depth or (2 if examples.noise_variance else 3) * layers, damping)
