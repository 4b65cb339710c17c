"""Recipes: a model, its data and its stages in one YAML file."""

import os
from abc import abstractmethod
from pathlib import Path
from typing import Annotated, Any, Unpack

import torch
from pydantic import BeforeValidator, Field

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.atomic import expand_home
from unrolled_vamp.io.checkpoint import load
from unrolled_vamp.io.shipped import shipped_folder
from unrolled_vamp.networks.base import Network
from unrolled_vamp.training.data import MODEL, Data, derive_seed
from unrolled_vamp.training.fitting import FitOptions, Run, fit, preparing
from unrolled_vamp.training.recipes.changes import Changes
from unrolled_vamp.training.recipes.yaml_text import read_tree
from unrolled_vamp.training.sections import Section, TaggedSection, build
from unrolled_vamp.training.stages import Stage, as_list


class FittedPart(TaggedSection):
    """A part of a model that is fitted to the recipe's data first, written ``{fit: KIND}``."""

    @abstractmethod
    def __call__(self, model: dict[str, Any], data: Data) -> Any:
        """The fitted part."""


class Recipe(Section):
    """All that it takes to train a model again.

    Attributes:
        model: A registry tree, in which ``{"file": name}`` is an array; or ``{"checkpoint": name}``
            to train on from a checkpoint.
        data: A `Data`, or its ``kind`` and settings.
        stages: The `Stage` s, in order.
        notes: Text for the checkpoint to carry, such as the credit for its data.

    >>> recipe = read_recipe("lvamp")
    >>> recipe.network().depth, recipe.data.kind
    (10, 'prior')
    """

    model: dict[str, Any]
    data: Annotated[Data, BeforeValidator(Data.choose)]
    stages: Annotated[list[Stage], BeforeValidator(as_list)] = Field(default=[Stage()])
    seed: int = Field(default=0, ge=0, lt=2**63)
    notes: dict[str, str] = Field(default={})

    def network(self, seed: int | None = None) -> Network:
        """The untrained network."""
        if set(self.model) == {"checkpoint"}:
            network = load(str(self.model["checkpoint"]))
            if not any(weight.requires_grad for weight in network.parameters()):
                network.requires_grad_()
            return network
        try:
            with torch.random.fork_rng(devices=[]):
                seed = derive_seed(self.seed if seed is None else seed, MODEL)
                torch.default_generator.manual_seed(seed)
                network = build(self._fitted(self.model))
        except InputError as error:
            raise InputError(f"model: {error}") from None
        if not isinstance(network, Network):
            raise InputError(f"model: a {type(network).__name__} is no network. Try type: VAMP.")
        return network

    def _fitted(self, tree: Any) -> Any:
        if not isinstance(tree, dict):
            return tree
        if set(tree) == {"fit"}:
            return FittedPart.choose(tree["fit"])(self.model, self.data)
        return {key: self._fitted(value) for key, value in tree.items()}

    def train(self, **options: Unpack[FitOptions]) -> Run:
        """Build the network and `fit` it. A ``seed`` among the options replaces the recipe's."""
        with preparing(options):
            network = self.network(options.setdefault("seed", self.seed))
            if self.notes:
                options["notes"] = {"notes": self.notes, **(options.get("notes") or {})}
            return fit(network, self.data, self.stages, **options)


def shipped_recipes() -> dict[str, Path]:
    """The shipped recipes by name."""
    return {path.stem: path for path in sorted(shipped_folder("train").glob("*.yaml"))}


def read_recipe(source: str | os.PathLike[str], changes: Changes | None = None) -> Recipe:
    """Read a YAML file, or a shipped recipe by name. Nothing in it is run or imported."""
    path = expand_home(source)
    shipped = shipped_recipes()
    if not path.is_file() and str(source) not in shipped:
        raise InputError(
            f"There is no recipe {source}. The shipped ones are: {', '.join(shipped)}."
        )
    path = path if path.is_file() else shipped[str(source)]
    try:
        tree = read_tree(path)
        return Recipe(**(changes.apply(tree) if changes else tree))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
