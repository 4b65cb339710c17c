"""Training with Lightning: one call to `fit`, YAML recipes, or modules for your own Trainer."""

from unrolled_vamp.training.data import Batch, Data, DataModule
from unrolled_vamp.training.fitting import FitOptions, Run, fit
from unrolled_vamp.training.losses import Denoising, Loss, Reconstruction
from unrolled_vamp.training.module import NetworkModule
from unrolled_vamp.training.recipe import Recipe, read_recipe
from unrolled_vamp.training.sources import PairData, PriorData, SignalData
from unrolled_vamp.training.stages import Stage

__all__ = [
    "Batch",
    "Data",
    "DataModule",
    "Denoising",
    "FitOptions",
    "Loss",
    "NetworkModule",
    "PairData",
    "PriorData",
    "Recipe",
    "Reconstruction",
    "Run",
    "SignalData",
    "Stage",
    "fit",
    "read_recipe",
]
