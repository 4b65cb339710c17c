"""From a matrix and example signals to a trained network, with nothing to choose."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Unpack

import torch
from rich.console import Console
from torch import Tensor

from unrolled_vamp.core.checks import check_count
from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.tensors import TensorLike, abs2
from unrolled_vamp.denoisers.vector_mixture import VectorMixture
from unrolled_vamp.networks.base import Network
from unrolled_vamp.networks.parts import MAX_DEPTH
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.tasks.signals.convolutional import ConvDenoiser
from unrolled_vamp.tasks.signals.training.clusters import fit_mixture
from unrolled_vamp.tasks.signals.training.covariances import fit_gaussian
from unrolled_vamp.tasks.signals.training.examples import Examples
from unrolled_vamp.tasks.signals.training.separable import separable_denoisers
from unrolled_vamp.tasks.signals.warm import WarmVAMP
from unrolled_vamp.training.data import MODEL, derive_seed
from unrolled_vamp.training.fitting import FitOptions, Run, fit, preparing
from unrolled_vamp.training.losses import Denoising, Reconstruction
from unrolled_vamp.training.stages import Stage

_TIE_DB = 0.1
_DAMPINGS = (0.85, 0.6)  # Undamped, VAMP fails on a few signals in a thousand: too few to see here.
_SCALAR_DEPTH, _SCALAR_STEPS = 40, 100
_CNN_DEPTH, _CNN_STEPS, _TRIAL_STEPS = 10, (2000, 900), (250, 50)
_TRIAL_HANDICAP = 1.4  # Full training usually multiplies a trial's gain in dB by more than this.
_LONG_TRIAL = 4  # times the steps, for a CNN that trails by less than this factor in dB
_BATCH_ENTRIES = 2**12


class _Candidate(NamedTuple):
    """An untrained network, how to train it, and the validation error that it has shown."""

    name: str
    error: float
    network: Network
    stages: list[Stage]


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
    verbose = options.get("progress", True) if verbose is None else verbose
    with preparing(options) as leads:
        examples = Examples(matrix, signals, noise_variance, measurements, seed)
        say = Console(stderr=True, quiet=not (verbose and leads), highlight=False).print
        say(f"Trying models on {len(examples.held_out.x)} held-out signals (NMSE):")
        linear, best = _choose(examples, depth, steps, options.get("device"), say)
        say(f"Chosen: {best.name}.")
        notes = {"choice": best.name, "linear_nmse_db": round(linear.error, 1)}
        options["notes"] = notes | dict(options.get("notes") or {})
        return fit(best.network, examples.data, best.stages, **options)


def _choose(
    examples: Examples,
    depth: int | None,
    steps: int | None,
    device: str | torch.device | None,
    say: Callable[[str], None],
) -> tuple[_Candidate, _Candidate]:
    """The linear estimator, and the best candidate of all."""

    def shown(candidate: _Candidate) -> _Candidate:
        say(f"{candidate.error:8.1f} dB  {candidate.name}")
        return candidate

    gaussian = fit_gaussian(examples)
    linear = shown(_exact("linear estimator", examples, gaussian))
    if _is_exact(linear, examples):
        return linear, linear
    # A smaller gain may be chance, the more so the fewer signals show it.
    best, margin = linear, _TIE_DB + 3 / len(examples.held_out.x)
    for candidate in map(shown, _fitted(examples, gaussian, depth, steps)):
        if candidate.error < best.error - margin:
            best = candidate
    if depth != 1 and _has_local_structure(examples.signals) and not _is_exact(best, examples):
        trial = functools.partial(
            _convolutional, examples, gaussian, depth or _CNN_DEPTH, steps, device
        )
        cnn, gain_so_far = trial(1), linear.error - best.error
        gain = linear.error - cnn.error
        if gain > margin and _TRIAL_HANDICAP * gain <= gain_so_far < _LONG_TRIAL * gain:
            cnn = trial(_LONG_TRIAL)
        gain = linear.error - shown(cnn).error
        if gain > margin and _TRIAL_HANDICAP * gain > gain_so_far:
            best = cnn
    return linear, best


def _is_exact(candidate: _Candidate, examples: Examples) -> bool:
    """Whether its error is too small, beside the signals' variation, to be worth lowering."""
    x = examples.signals
    return 10 ** (candidate.error / 10) < 1e-9 * float(abs2(x - x.mean(0)).sum() / abs2(x).sum())


def _has_local_structure(signals: Tensor) -> bool:
    """Whether nearby entries, or their sizes, correlate. If not, a CNN has nothing to learn."""
    centred = signals - signals.mean(0)
    threshold = 0.03 + 4 / centred.numel() ** 0.5
    return signals.shape[1] >= 16 and any(
        (field[:, lag:] * field[:, :-lag].conj()).mean().abs() > threshold * abs2(field).mean()
        for field in (centred, centred.abs() - centred.abs().mean())
        for lag in range(1, 5)
    )


def _exact(name: str, examples: Examples, mixture: VectorMixture) -> _Candidate:
    network = examples.in_precision(WarmVAMP(examples.operator, mixture, examples.noise_variance))
    return _Candidate(name, examples.errors(network)[-1], network, [])


def _fitted(
    examples: Examples, gaussian: VectorMixture, depth: int | None, steps: int | None
) -> Iterator[_Candidate]:
    """The candidates that can be judged with no training."""
    for name, denoiser in separable_denoisers(examples.signals):
        yield _separable(name, examples, denoiser, depth, steps)
    if (mixture := fit_mixture(examples, gaussian)) is not None:
        yield _exact(f"mixture of {mixture.count} Gaussians", examples, mixture)


def _separable(
    name: str, examples: Examples, denoiser: Denoiser, depth: int | None, steps: int | None
) -> _Candidate:
    """VAMP with the damping and the fewest layers that do about as well as any."""
    operator = examples.operator if getattr(denoiser, "basis", None) else examples.balanced()

    def network(layers: int, damping: float) -> Network:
        learn = ("denoiser", "noise")
        vamp = VAMP(
            operator, denoiser, examples.noise_variance, layers, learn=learn, damping=damping
        )
        return examples.in_precision(vamp)

    trials = [
        (error, layers, damping)
        for damping in _DAMPINGS
        for layers, error in enumerate(examples.errors(network(depth or _SCALAR_DEPTH, damping)), 1)
        if depth in (None, layers)
    ]
    least = min(trials)[0]
    error, layers, damping = next(trial for trial in trials if trial[0] <= least + _TIE_DB)
    # Signals not yet seen may need more layers than the held-out ones did.
    layers = depth or min(_SCALAR_DEPTH, layers + layers // 2)
    batch = min(64, max(4, 2 * _BATCH_ENTRIES // examples.operator.columns))
    stage = Stage(steps=steps or _SCALAR_STEPS, batch_size=batch, learning_rate=1e-2)
    return _Candidate(name, error, network(layers, damping), [stage])


def _convolutional(
    examples: Examples,
    gaussian: VectorMixture,
    depth: int,
    steps: int | None,
    device: str | torch.device | None,
    trial_length: int,
) -> _Candidate:
    """The CNN, judged by a short trial of the training that it would get."""

    def network() -> WarmVAMP:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(examples.seed, MODEL))
            denoiser = ConvDenoiser(gaussian)
        warm = WarmVAMP(examples.operator, denoiser, examples.noise_variance, depth, learn=True)
        examples.in_precision(warm)
        return warm

    trial, x = network(), examples.signals
    # The CNN first learns plain denoising, around the noise level that the layers start at.
    snr = round(10 * float((abs2(x - x.mean()).mean() / trial.variance).log10()))
    batch = min(32, max(2, _BATCH_ENTRIES // x.shape[1]))
    share = min(1.0, _BATCH_ENTRIES / (batch * x.shape[1]))  # Fewer steps, where each sees more.

    def stages(denoising: int, unrolled: int) -> list[Stage]:
        return [
            Stage(
                steps=denoising,
                batch_size=2 * batch,
                learning_rate=8e-3,
                only=["denoiser"],
                loss=Denoising(snr_db=(snr - 9, snr + 13)),
                validate_every=500,
            ),
            Stage(
                steps=unrolled,
                batch_size=batch,
                learning_rates={"denoiser": 3e-3},
                loss=Reconstruction(intermediate=0.1),
                validate_every=100,
            ),
        ]

    short = stages(*(min(trial_length * count, steps or 10**9) for count in _TRIAL_STEPS))
    run = fit(trial, examples.data, short, seed=examples.seed, device=device, progress=False)
    full = stages(*(steps or round(share * count) for count in _CNN_STEPS))
    return _Candidate("CNN", run.nmse_db[-1], network(), full)
