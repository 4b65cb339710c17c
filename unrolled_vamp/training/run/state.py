"""Where a run stands, and the files that let it outlive its process."""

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


def changing_tensors(network: nn.Module) -> dict[str, Tensor]:
    """All that training can change: everything but the operator's constants."""
    buffers = {n: b for n, b in network.named_buffers() if not n.startswith("operator.")}
    return dict(network.named_parameters()) | buffers


def snapshot(network: nn.Module) -> dict[str, Tensor]:
    """A copy of the network's weights, on the CPU."""
    tensors = changing_tensors(network)
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


@torch.no_grad()
def restore(network: nn.Module, weights: dict[str, Tensor]) -> None:
    """Put a snapshot back."""
    for name, tensor in changing_tensors(network).items():
        tensor.copy_(weights[name])


@dataclass
class TrainingState:
    """Everything that the rest of a run depends on. Batches need no state: steps seed them."""

    recipe: dict[str, Any]
    """What was asked for, which a resumed run must ask for again."""
    fingerprint: list[float]
    """Sums over the validation data, which tell another matrix or other signals."""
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

    def write(self, folder: Path, overwrite: bool) -> None:
        """Write the folder's state, whole or not at all."""
        # Through memory, because torch.save reports a full disk as an obscure RuntimeError.
        buffer = io.BytesIO()
        torch.save(vars(self), buffer)
        with atomic_write(folder / STATE_FILE, overwrite) as temporary:
            temporary.write_bytes(buffer.getbuffer())
        (folder / STARTED_FILE).unlink(missing_ok=True)

    def write_with_model(
        self, folder: Path, overwrite: bool, network: nn.Module, recipe: dict[str, Any]
    ) -> None:
        """Put the state in place first, since it can give the model again."""
        with atomic_write(folder / MODEL_FILE, overwrite=True) as temporary:
            save(network, temporary, recipe)
            self.models = [*self.models[-1:], _digest(temporary)]
            self.write(folder, overwrite)

    def adopt_model(self, folder: Path) -> None:
        """Take over the folder's model, which the run will replace, if the run itself wrote it."""
        if (model := folder / MODEL_FILE).exists():
            if (digest := _digest(model)) not in self.models:
                raise InputError(
                    f"{model} is not the model that this run saved last, and resuming would "
                    "replace it. Move it out of the folder first."
                )
            self.models = [digest]

    def resumed_from(self, folder: Path) -> "TrainingState":
        """The folder's state, once it is seen to belong to the run that this one starts."""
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
        changed = [key for key, value in self.recipe.items() if other.recipe.get(key) != value]
        shapes = [{name: t.shape for name, t in each.weights.items()} for each in (self, other)]
        sums = zip(self.fingerprint, other.fingerprint, strict=True)
        if not changed and shapes[0] != shapes[1]:
            changed.append("model")
        if not changed and not all(math.isclose(*pair, rel_tol=1e-5) for pair in sums):
            changed.append("matrix or data")
        return changed


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
