"""Training with Lightning: one call to `fit`, YAML recipes, or modules for your own Trainer."""

from unrolled_vamp.training.data import Batch, Data, DataModule
from unrolled_vamp.training.evolution import DistributionData, StateEvolution, fit_state_evolution
from unrolled_vamp.training.fitting import FitOptions, Run, fit
from unrolled_vamp.training.losses import Decorrelation, Denoising, Loss, Reconstruction
from unrolled_vamp.training.module import NetworkModule
from unrolled_vamp.training.recipes.recipe import Recipe, read_recipe
from unrolled_vamp.training.scalar_priors import fit_prior
from unrolled_vamp.training.sources import LikelihoodData, PairData, PriorData, SignalData
from unrolled_vamp.training.stages import Stage

__all__ = [
    "Batch",
    "Data",
    "DataModule",
    "Decorrelation",
    "Denoising",
    "DistributionData",
    "FitOptions",
    "LikelihoodData",
    "Loss",
    "NetworkModule",
    "PairData",
    "PriorData",
    "Recipe",
    "Reconstruction",
    "Run",
    "SignalData",
    "Stage",
    "StateEvolution",
    "fit",
    "fit_prior",
    "fit_state_evolution",
    "read_recipe",
]
