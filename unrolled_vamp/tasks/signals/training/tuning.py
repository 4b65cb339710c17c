"""Tuning to one matrix: small networks are trained for it, and blended in if they help."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import abs2, decibels
from unrolled_vamp.denoisers.vector_mixture import VectorMixture
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.tasks.signals.stationary import StationaryGaussian
from unrolled_vamp.tasks.signals.training.choice import has_local_structure
from unrolled_vamp.tasks.signals.training.denoising import batch_size
from unrolled_vamp.tasks.signals.training.examples import Examples, RescaledSignals
from unrolled_vamp.tasks.signals.tuned import TunedReadout
from unrolled_vamp.training.data import MODEL, Batch, Data, derive_seed
from unrolled_vamp.training.fitting import fit
from unrolled_vamp.training.losses import Loss
from unrolled_vamp.training.stages import Stage

# Each small network's width, its steps, its batch over that of a prior's CNN, and its learning
# rate. They were chosen by experiment, to take about 20 CPU-seconds each.
_NETWORKS = {"CNN": (32, 700, 1, 6e-3), "perceptron": (256, 2000, 4, 3e-3)}
_MAX_EPOCHS = 100  # Few examples get fewer steps.
# A small network gains a few dB on the linear estimator, so it adds nothing to layers that gain
# this many. Under a matrix of more than so many entries, its training would take minutes.
_UNBEATABLE_DB, _MAX_ENTRIES = 15, 2**22
# A readout is trusted with signals up to this many times larger or smaller than the held-out ones.
_REACH = 2.0


class ReadoutLoss(Loss):
    """Trains a readout's own answer and its variances v: log⟨e/√⟨v⟩⟩ + 0.1 ⟨e/v + log v⟩.

    e is the squared error. Dividing it by √⟨v⟩ keeps a few hard signals from ruling the loss.
    """

    def __call__(self, network: Any, batch: Batch, data: Data | None) -> Tensor:
        (mean, variance), _ = network.posterior(batch.y, network.noise_variance)
        errors, unit = abs2(mean - batch.x), variance.mean(-1, keepdim=True).detach()
        variance_loss = errors.detach() / variance + variance.log()
        return (errors / unit.sqrt()).mean().log() + 0.1 * variance_loss.mean()

    def errors(self, network: Any, batch: Batch, data: Data | None) -> Tensor:
        (mean, _), _ = network.posterior(batch.y, network.noise_variance)
        return (abs2(mean - batch.x).sum() / abs2(batch.x).sum())[None]


@torch.no_grad()
def tune(
    net: VAMP,
    examples: Examples,
    gaussian: VectorMixture | StationaryGaussian,
    steps: int | None,
    device: str | torch.device | None,
    say: Callable[[str], None],
) -> None:
    """Give ``net`` a :class:`TunedReadout` for each small network that lowers its held-out error.

    The networks are trained apart from the layers, which have seen the training signals and would
    seem too good on them. The held-out ones give the share θ and a factor on the variances.
    """
    x, y, *_ = examples.held_out
    if examples.matrix.numel() > _MAX_ENTRIES:
        return
    estimate = net.run(net.make_problem(y)).state.estimate
    if examples.error_db(estimate) < examples.error(examples.as_prior(gaussian)) - _UNBEATABLE_DB:
        return
    say(f"Tuning to this matrix:\n{examples.error_db(estimate):8.1f} dB  the layers alone")
    # Rescaled examples would hide what a signal's amplitude says of its shape.
    data = examples.data
    data = data.model_copy(update={"spread": 0.0}) if isinstance(data, RescaledSignals) else data
    for name, (width, most, factor, rate) in _NETWORKS.items():
        grid = examples.grid if name == "CNN" else None
        if grid and not has_local_structure(examples.signals, grid):
            continue
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(examples.seed, MODEL))
            readout = TunedReadout(
                examples.operator, gaussian, examples.noise_variance, width, grid
            )
        batch = factor * batch_size(x.shape[1], least=2)
        count = min(most, steps or most, math.ceil(_MAX_EPOCHS * len(examples.signals) / batch))
        stage = Stage(
            steps=count, batch_size=batch, learning_rate=rate, optimizer="muon", loss=ReadoutLoss()
        )
        readout = examples.in_precision(readout)
        fit(readout, data, stage, seed=examples.seed, device=device, progress=False)
        (mean, variance), sizes = readout.requires_grad_(False).posterior(y, readout.noise_variance)
        step = mean - estimate
        share = ((step.conj() * (x - estimate)).real.sum() / abs2(step).sum()).clamp(0, 1)
        before, after = (abs2(each - x).sum(1) for each in (estimate, estimate + share * step))
        # Mending one failure of the layers must not cost the typical signal more than it gains.
        gain, typical_gain = decibels(before.sum() / after.sum()), decibels(before / after).median()
        if is_kept := gain + typical_gain.clamp_max(0) > examples.margin:
            readout.sizes = float(sizes.min()) / _REACH, _REACH * float(sizes.max())
            readout.variance_factor = float((abs2(mean - x) / variance).mean())
            readout.share, readout.inner = float(share), net.readout
            net.readout, estimate = readout, estimate + share * step
        outcome = f"its share is {share:.2f}" if is_kept else "it is left out"
        say(f"{examples.error_db(estimate):8.1f} dB  with a small {name}: {outcome}")
