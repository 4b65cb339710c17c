"""Which prior suits a set of examples: a Gaussian, a scalar one, a mixture or a CNN."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.denoisers.vector_mixture import VectorMixture
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.tasks.signals.learned import LearnedPrior, levels_of
from unrolled_vamp.tasks.signals.neural import NeuralDenoiser
from unrolled_vamp.tasks.signals.training.clusters import fit_mixture
from unrolled_vamp.tasks.signals.training.covariances import fit_gaussian
from unrolled_vamp.tasks.signals.training.denoising import Bench, PosteriorLoss, posterior_stage
from unrolled_vamp.tasks.signals.training.examples import Examples
from unrolled_vamp.tasks.signals.training.separable import separable_denoisers
from unrolled_vamp.training.data import MODEL, derive_seed
from unrolled_vamp.training.fitting import fit
from unrolled_vamp.training.stages import Stage

_TIE_DB = 0.1
_TRIAL_SHARE = 0.2
_TRIAL_HANDICAP = 1.4  # Full training usually multiplies a trial's gain in dB by more than this.


class Candidate(NamedTuple):
    """A prior, the held-out error in dB that it has shown, and the training that it still needs."""

    name: str
    error: float
    prior: LearnedPrior
    stages: list[Stage]


def neural_prior(
    gaussian: VectorMixture, levels: tuple[float, float, float], seed: int
) -> LearnedPrior:
    """An untrained CNN on this Gaussian, with first weights that depend on the seed alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, MODEL))
        return LearnedPrior(NeuralDenoiser(gaussian), gaussian.length, levels)


class Chooser:
    """Judges priors on the held-out examples: under their matrix, or else as denoisers."""

    def __init__(
        self,
        examples: Examples,
        steps: int | None,
        device: str | torch.device | None,
        say: Callable[[str], None],
    ) -> None:
        self.examples, self.steps, self.device, self.say = examples, steps, device, say
        self.levels = levels_of(examples.signals)

    @torch.no_grad()
    def error(self, prior: LearnedPrior) -> float:
        examples = self.examples
        if examples.has_matrix:
            net = VAMP(examples.operator, prior, examples.noise_variance)
            return examples.errors(examples.in_precision(net))[-1]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(examples.seed)
            error = 10 * math.log10(PosteriorLoss().error(prior, examples.held_out.x))
        return error if math.isfinite(error) else math.inf

    def _shown(self, candidate: Candidate) -> Candidate:
        self.say(f"{candidate.error:8.1f} dB  {candidate.name}")
        return candidate

    def _fitted(self, name: str, model: Denoiser) -> Candidate:
        prior = LearnedPrior(model, self.examples.signals.shape[1], self.levels)
        return self._shown(Candidate(name, self.error(prior), prior, []))

    def _others(self, gaussian: VectorMixture) -> Iterator[Candidate]:
        for name, denoiser in separable_denoisers(self.examples.signals):
            yield self._fitted(name, denoiser)
        if (mixture := fit_mixture(self.examples, gaussian)) is not None:
            yield self._fitted(f"mixture of {mixture.count} Gaussians", mixture)

    def _trial(self, gaussian: VectorMixture) -> Candidate:
        """The CNN, judged by a short trial of the training that it would get."""
        examples = self.examples
        tried, fresh = (neural_prior(gaussian, self.levels, examples.seed) for _ in range(2))
        short, full = (
            posterior_stage(gaussian.length, self.steps, share) for share in (_TRIAL_SHARE, 1)
        )
        bench = examples.in_precision(Bench(tried))
        fit(bench, examples.plain, short, seed=examples.seed, device=self.device, progress=False)
        return Candidate("CNN", self.error(tried), fresh, [full])

    def choose(self, tries_cnn: bool = True) -> tuple[Candidate, Candidate]:
        """The Gaussian, and the best candidate of all."""
        examples, x = self.examples, self.examples.signals
        measure = "NMSE" if examples.has_matrix else "NMSE of denoising, over all noise levels"
        self.say(f"Trying models on {len(examples.held_out.x)} held-out signals ({measure}):")
        gaussian = fit_gaussian(examples)
        linear = best = self._fitted("linear estimator", gaussian)
        # A smaller gain may be chance, the more so the fewer signals show it.
        margin = _TIE_DB + (3 if examples.has_matrix else 1) / len(examples.held_out.x)
        exact_db = 10 * math.log10(1e-9 * float(abs2(x - x.mean(0)).sum() / abs2(x).sum()))
        for candidate in self._others(gaussian) if linear.error > exact_db else ():
            if candidate.error < best.error - margin:
                best = candidate
        if tries_cnn and best.error > exact_db and _has_local_structure(x):
            cnn = self._trial(gaussian)
            gain = linear.error - self._shown(cnn).error
            if gain > margin and _TRIAL_HANDICAP * gain > linear.error - best.error:
                best = cnn
        self.say(f"Chosen: {best.name}.")
        return linear, best


def _has_local_structure(signals: Tensor) -> bool:
    """Whether nearby entries, or their sizes, correlate. If not, a CNN has nothing to learn."""
    centred = signals - signals.mean(0)
    threshold = 0.03 + 4 / centred.numel() ** 0.5
    return signals.shape[1] >= 16 and any(
        (field[:, lag:] * field[:, :-lag].conj()).mean().abs() > threshold * abs2(field).mean()
        for field in (centred, centred.abs() - centred.abs().mean())
        for lag in range(1, 5)
    )
