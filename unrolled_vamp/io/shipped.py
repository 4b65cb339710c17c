"""Where the shipped recipes and checkpoints are."""

from pathlib import Path
from typing import Literal

_PACKAGE = Path(__file__).resolve().parent.parent


def shipped_folder(name: Literal["train", "checkpoints"]) -> Path:
    """The folder inside an installed wheel, or beside the package in a checkout."""
    packaged = _PACKAGE / "_shipped" / name
    return packaged if packaged.is_dir() else _PACKAGE.parent / name


def shipped_checkpoints() -> dict[str, Path]:
    """The shipped checkpoints by name."""
    return {path.stem: path for path in sorted(shipped_folder("checkpoints").glob("*.safetensors"))}
