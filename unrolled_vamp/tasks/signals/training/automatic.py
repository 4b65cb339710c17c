"""From a matrix and example signals to a trained network, with nothing to choose."""

from collections.abc import Callable
from typing import Any, Unpack

from rich.console import Console

from unrolled_vamp.core.checks import check_count
from unrolled_vamp.core.tensors import TensorLike
from unrolled_vamp.networks.parts import MAX_DEPTH
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.tasks.signals.learned import LearnedPrior
from unrolled_vamp.tasks.signals.training.choice import Chooser
from unrolled_vamp.tasks.signals.training.examples import Examples
from unrolled_vamp.training.fitting import FitOptions, Run, fit, preparing
from unrolled_vamp.training.losses import Reconstruction
from unrolled_vamp.training.stages import Stage

_TIE_DB = 0.1
_DAMPINGS = (0.85, 0.6)  # Undamped, VAMP fails on a few signals in a thousand: too few to see here.
_SCALAR_STEPS = 100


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
    """Pick the model that suits example ``signals`` (count, N) under A (M, N), and train it.

    A tenth of the examples (up to a fifth, if they are few) decides between the best linear
    estimator, VAMP with a scalar prior, a Gaussian mixture over whole vectors and a CNN.

    Args:
        noise_variance: σ²; None to estimate it from ``measurements``.
        measurements: the signals' real y, shaped (count, M); by default y is simulated.
        depth: the number of layers. The linear estimator and the mixture are exact in one.
        steps: optimizer steps in each stage.
        verbose: whether to print each model's error and the choice; by default, with ``progress``.
        options: as for :func:`fit`.

    >>> import unrolled_vamp as uvamp
    >>> x = uvamp.BernoulliGaussian(0.1).sample((100, 100), generator=0)
    >>> A = uvamp.IIDGaussian(50, 100).sample()
    >>> run = train_automatically(A, x, 1e-4, steps=2, progress=False)
    >>> run.network.recipe["choice"], run.nmse_db[-1] < -30
    ('scalar prior', True)
    """
    depth = None if depth is None else check_count("depth", depth, high=MAX_DEPTH)
    steps = None if steps is None else check_count("steps", steps, high=10**9)
    seed = check_count("seed", options.get("seed", 0), low=0, high=2**63 - 1)
    with preparing(options) as leads:
        examples = Examples(matrix, signals, noise_variance, measurements, seed)
        chooser = Chooser(examples, steps, options.get("device"), speaker(verbose, options, leads))
        linear, best = chooser.choose(tries_cnn=depth != 1)
        prior, stages = best.prior, best.stages
        if prior.has_start:
            depth = 1 if prior.is_exact else depth
            network = VAMP(
                examples.operator, prior, examples.noise_variance, depth, learn="denoiser"
            )
        else:
            network = _shortest(examples, prior, depth)
            batch = min(64, max(4, 2**13 // prior.length))
            stages = [Stage(steps=steps or _SCALAR_STEPS, batch_size=batch, learning_rate=1e-2)]
        notes = {"choice": best.name, "linear_nmse_db": round(linear.error, 1)}
        options["notes"] = notes | dict(options.get("notes") or {})
        return fit(
            examples.in_precision(network),
            examples.data,
            stages,
            validate_by=Reconstruction(),
            **options,
        )


def speaker(verbose: bool | None, options: FitOptions, leads: bool) -> Callable[[str], None]:
    """What prints a line on standard error, or nothing."""
    verbose = options.get("progress", True) if verbose is None else verbose
    return Console(stderr=True, quiet=not (verbose and leads), highlight=False).print


def _shortest(examples: Examples, prior: LearnedPrior, depth: int | None) -> VAMP:
    """VAMP with the damping and the fewest layers that do about as well as any."""

    def network(layers: int, damping: float) -> VAMP:
        options: dict[str, Any] = {"learn": ("denoiser", "noise"), "damping": damping}
        return VAMP(examples.operator, prior, examples.noise_variance, layers, **options)

    trials = [
        (error, layers, damping)
        for damping in _DAMPINGS
        for layers, error in enumerate(
            examples.errors(examples.in_precision(network(depth or prior.depth, damping))), 1
        )
        if depth in (None, layers)
    ]
    least = min(trials)[0]
    _, layers, damping = next(trial for trial in trials if trial[0] <= least + _TIE_DB)
    # The slowest of many signals needs far more layers than the slowest of the held-out few.
    # With no noise the error has no floor, so it gains from each of them for longer.
    return network(depth or (2 if examples.noise_variance else 3) * layers, damping)
