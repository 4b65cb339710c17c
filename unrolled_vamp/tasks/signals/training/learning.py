"""Learn a prior once, for every matrix and noise level."""

from typing import Any, Unpack

from unrolled_vamp.core.checks import check_count
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import TensorLike
from unrolled_vamp.tasks.signals.learned import LearnedPrior
from unrolled_vamp.tasks.signals.training.automatic import speaker
from unrolled_vamp.tasks.signals.training.blind import learn_from_measurements
from unrolled_vamp.tasks.signals.training.choice import Chooser
from unrolled_vamp.tasks.signals.training.denoising import Bench, PosteriorLoss
from unrolled_vamp.tasks.signals.training.examples import Examples
from unrolled_vamp.training.fitting import FitOptions, Run, fit, preparing


def learn_prior(
    examples: TensorLike | None = None,
    *,
    measurements: TensorLike | None = None,
    operator: Any = None,
    noise_variance: float | None = None,
    steps: int | None = None,
    verbose: bool | None = None,
    **options: Unpack[FitOptions],
) -> LearnedPrior:
    """A prior for signals like the ``examples`` (count, N), to use as ``VAMP(A, prior, σ²)``.

    Held-out examples decide between a Gaussian, a scalar prior, a Gaussian mixture over whole
    vectors and a CNN. ``prior.recipe`` says which it is, and how well it did.

    Args:
        measurements, operator: in place of examples, their y (count, M) and the A that gave it.
            The signals must then be stationary, or have independent entries.
        noise_variance: that of those measurements, if it is known.
        steps: optimizer steps for the CNN.
        verbose: whether to print each model's error and the choice; by default, with ``progress``.
        options: as for :func:`fit`, such as ``folder``, ``resume`` and ``seed``.

    >>> import unrolled_vamp as uvamp
    >>> x = uvamp.BernoulliGaussian(0.1).sample((101, 100), generator=0)
    >>> prior = learn_prior(x[1:], progress=False)
    >>> net = uvamp.VAMP(uvamp.IIDGaussian(50, 100), prior, 1e-6)
    >>> prior.recipe["choice"], bool((net(net.operator(x[0])) - x[0]).norm() < 0.01)
    ('scalar prior', True)
    """
    run = learning_run(examples, measurements, operator, noise_variance, steps, verbose, options)
    prior = run.network.denoiser
    assert isinstance(prior, LearnedPrior)
    prior.recipe = run.network.recipe
    return prior.requires_grad_(False).eval()


def learning_run(
    signals: TensorLike | None,
    measurements: TensorLike | None,
    operator: Any,
    noise_variance: float | None,
    steps: int | None,
    verbose: bool | None,
    options: FitOptions,
) -> Run:
    """:func:`learn_prior`, with all that `fit` leaves."""
    steps = None if steps is None else check_count("steps", steps, high=10**9)
    seed = check_count("seed", options.get("seed", 0), low=0, high=2**63 - 1)
    is_blind = measurements is not None and operator is not None and signals is None
    if not is_blind and (
        signals is None or any(x is not None for x in (measurements, operator, noise_variance))
    ):
        raise InputError(
            "learn_prior takes either examples alone, or measurements= with their operator=. For "
            "examples and a matrix together, use train_automatically."
        )
    with preparing(options) as leads:
        say = speaker(verbose, options, leads)
        if signals is None:
            return learn_from_measurements(
                measurements, operator, noise_variance, steps, say, options
            )
        examples = Examples(None, signals, None, seed=seed)
        _, best = Chooser(examples, steps, options.get("device"), say).choose()
        options["notes"] = {"choice": best.name} | dict(options.get("notes") or {})
        bench = examples.in_precision(Bench(best.prior))
        data = examples.final if best.stages else examples.plain
        return fit(bench, data, best.stages, validate_by=PosteriorLoss(), **options)
