"""Where a run stands, and the files that let it outlive its process."""

import io
import math
import pickle
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.io.atomic import atomic_write
from unrolled_vamp.networks.base import Network

MODEL_FILE, STATE_FILE, LOG_FOLDER = "model.safetensors", "training-state.pt", "logs"


def changing_tensors(network: Network) -> dict[str, Tensor]:
    """All that training can change: everything but the operator's constants."""
    buffers = {n: b for n, b in network.named_buffers() if not n.startswith("operator.")}
    return dict(network.named_parameters()) | buffers


def snapshot(network: Network) -> dict[str, Tensor]:
    """A copy of the network's weights, on the CPU."""
    tensors = changing_tensors(network)
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


@torch.no_grad()
def restore(network: Network, weights: dict[str, Tensor]) -> None:
    """Put a snapshot back."""
    for name, tensor in changing_tensors(network).items():
        tensor.copy_(weights[name])


@dataclass
class Ledger:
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

    def write(self, folder: Path, overwrite: bool) -> None:
        """Write the folder's state, whole or not at all."""
        # Through memory, because torch.save reports a full disk as an obscure RuntimeError.
        buffer = io.BytesIO()
        torch.save(vars(self), buffer)
        with atomic_write(folder / STATE_FILE, overwrite) as temporary:
            temporary.write_bytes(buffer.getbuffer())

    def resumed_from(self, folder: Path) -> "Ledger":
        """The folder's state, once it is seen to belong to the run that this one starts."""
        path = folder / STATE_FILE
        try:
            with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums
                if archive.testzip() is not None:
                    raise zipfile.BadZipFile
            saved = Ledger(**torch.load(path, map_location="cpu", weights_only=True))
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

    def _differences(self, other: "Ledger") -> list[str]:
        changed = [key for key, value in self.recipe.items() if other.recipe.get(key) != value]
        shapes = [{name: t.shape for name, t in each.weights.items()} for each in (self, other)]
        sums = zip(self.fingerprint, other.fingerprint, strict=True)
        if not changed and shapes[0] != shapes[1]:
            changed.append("model")
        if not changed and not all(math.isclose(*pair, rel_tol=1e-5) for pair in sums):
            changed.append("matrix or data")
        return changed


def holds_a_run(folder: Path, resume: bool) -> bool:
    """Whether there is a run to resume in ``folder``. Raises if one would be overwritten."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. A run needs a folder: choose another name.")
    if (folder / STATE_FILE).exists():
        if resume:
            return True
        raise InputError(
            f"{folder} already holds a run. Choose another folder, or continue it with --resume."
        )
    if (folder / MODEL_FILE).exists():
        raise InputError(f"{folder / MODEL_FILE} already exists. Choose another folder.")
    return False
