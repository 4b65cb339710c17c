"""The state of a training run, which is saved at each validation so that the run can resume."""

import hashlib
import io
import math
import pickle
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.atomic import atomic_write
from unrolled_vamp.io.checkpoint import save
from unrolled_vamp.training.run.folder import MODEL_FILE, STARTED_FILE, STATE_FILE
from unrolled_vamp.training.sections import without_unset


def changing_tensors(network: nn.Module) -> dict[str, Tensor]:
    """All that training can change: everything but the operator's constants."""
    buffers = {n: b for n, b in network.named_buffers() if not n.startswith("operator.")}
    return dict(network.named_parameters()) | buffers


def snapshot(network: nn.Module) -> dict[str, Tensor]:
    """A copy of the network's weights, on the CPU."""
    return {name: t.detach().to("cpu", copy=True) for name, t in changing_tensors(network).items()}


@torch.no_grad()
def restore(network: nn.Module, weights: dict[str, Tensor]) -> None:
    """Put a snapshot back."""
    for name, tensor in changing_tensors(network).items():
        tensor.copy_(weights[name])


@dataclass
class TrainingState:
    """Everything that the rest of a run depends on. Each batch is seeded from its step's number.

    ``best`` holds the weights that validated best, and ``weights`` those that training goes on
    from. ``untrained_db`` and ``best_db`` give the validation error after each layer.
    """

    recipe: dict[str, Any]
    """What was asked for, which a resumed run must ask for again."""
    fingerprint: list[float]
    """Sums over the validation data, which differ for another matrix or for other signals."""
    untrained_db: list[float]
    best_db: list[float]
    best: dict[str, Tensor]
    weights: dict[str, Tensor]
    optimizer: dict[int, Any] = field(default_factory=dict)
    stage: int = 0
    step: int = 0
    best_step: int = 0
    skipped: int = 0
    models: list[str] = field(default_factory=list)
    """Digests of the last two models that the run wrote: a kill may leave either in its folder."""

    def write(self, folder: Path) -> None:
        """Write the folder's state, whole or not at all."""
        # Through memory, because torch.save reports a full disk as an obscure RuntimeError.
        buffer = io.BytesIO()
        torch.save(vars(self), buffer)
        with atomic_write(folder / STATE_FILE, overwrite=True) as temporary:
            temporary.write_bytes(buffer.getbuffer())
        (folder / STARTED_FILE).unlink(missing_ok=True)

    def write_with_model(self, folder: Path, network: nn.Module, recipe: dict[str, Any]) -> None:
        """Write the model too. The state takes its place first, since it holds the best weights."""
        with atomic_write(folder / MODEL_FILE, overwrite=True) as temporary:
            save(network, temporary, recipe)
            self.models = [*self.models[-1:], _digest(temporary)]
            self.write(folder)

    def adopt_model(self, folder: Path) -> None:
        """Refuse to go on if the folder holds a model that this run did not write."""
        if (model := folder / MODEL_FILE).exists():
            if (digest := _digest(model)) not in self.models:
                raise InputError(
                    f"{model} is not the model that this run saved last, and resuming would "
                    "replace it. Move it out of the folder first."
                )
            self.models = [digest]

    def resumed_from(self, folder: Path) -> "TrainingState":
        """The state that is saved in ``folder``, if it has the same settings and data as this."""
        path = folder / STATE_FILE
        try:
            with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums
                if archive.testzip() is not None:
                    raise zipfile.BadZipFile
            saved = TrainingState(**torch.load(path, map_location="cpu", weights_only=True))
            changed = self._differences(saved)
        except (pickle.UnpicklingError, zipfile.BadZipFile, RuntimeError, TypeError, ValueError):
            raise InputError(
                f"{path} is damaged, so the run cannot be resumed. To train on from its best "
                f"model, use a recipe with model: {{checkpoint: {folder / MODEL_FILE}}}."
            ) from None
        if changed:
            raise InputError(
                f"The run in {folder} was started with other settings ({', '.join(changed)}). "
                "Resume it with the same ones, or train into another folder."
            )
        return saved

    def _differences(self, other: "TrainingState") -> list[str]:
        mine, theirs = without_unset(self.recipe), without_unset(other.recipe)
        changed = [key for key in self.recipe if mine.get(key) != theirs.get(key)]
        shapes = [{name: t.shape for name, t in each.weights.items()} for each in (self, other)]
        sums = zip(self.fingerprint, other.fingerprint, strict=True)
        if not changed and shapes[0] != shapes[1]:
            changed.append("model")
        if not changed and not all(math.isclose(*pair, rel_tol=1e-5) for pair in sums):
            changed.append("matrix or data")
        return changed


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
