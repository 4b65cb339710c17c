"""Checkpoints: one safetensors file that describes itself. See docs/checkpoints.md."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from unrolled_vamp.core.checks import check_finite
from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.registry import build, describe
from unrolled_vamp.io.atomic import atomic_write, expand_home
from unrolled_vamp.io.migrations import (
    DERIVED,
    MIGRATIONS,
    with_later_arguments,
    with_later_weights,
)
from unrolled_vamp.io.shipped import shipped_checkpoints
from unrolled_vamp.networks.base import Network

FORMAT = "unrolled-vamp"
FORMAT_VERSION = 3
_READ_LATER = ("data", "measurements", "result")
_DRAWS = re.compile(
    r"rand(n|int|perm)?|multinomial|(bernoulli|normal)_?|(kaiming_)?uniform_|random_"
)


class _TensorStore:
    """Names tensors for a file. One that is reached by several routes is stored once."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._names: dict[tuple[Any, ...], str] = {}
        # A freed tensor's address could be reused by another.
        self._alive: list[Tensor] = []

    def __call__(self, tensor: Tensor, name: str | None = None) -> dict[str, Any]:
        real = tensor.detach().resolve_conj()
        real = torch.view_as_real(real) if tensor.is_complex() else real
        identity = (real.data_ptr(), real.dtype, real.shape, real.stride())
        name = self._names.setdefault(identity, name or f"argument.{len(self._names)}")
        if name not in self.tensors:
            self._alive.append(real)
            check_finite(f"The network cannot be saved: {name}", real)
            self.tensors[name] = real.cpu().clone(memory_format=torch.contiguous_format)
        return {"tensor": name, "complex": True} if tensor.is_complex() else {"tensor": name}


def _digest(metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256((metadata["architecture"] + metadata["state"]).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def save(
    net: nn.Module,
    path: str | os.PathLike[str],
    recipe: Mapping[str, Any] | None = None,
    overwrite: bool = True,
) -> None:
    """Write a network or a prior, with its recipe, to one file, whole or not at all.

    As ``torch.save`` does, it replaces a file that is there, unless ``overwrite`` is False.

    >>> import tempfile, unrolled_vamp as uvamp
    >>> path = Path(tempfile.mkdtemp(), "model.safetensors")
    >>> save(uvamp.AMP(uvamp.IIDGaussian(20, 40), uvamp.SoftThreshold(), depth=3), path)
    >>> load(path).depth
    3
    """
    net = getattr(net, "_orig_mod", net)  # The network inside a compiled module.
    if not isinstance(net, Network | Denoiser):
        raise InputError(f"save(net, path) takes a network or a prior, not a {type(net).__name__}.")
    store = _TensorStore()
    state = {
        name: store(tensor, name)
        for name, tensor in net.state_dict().items()
        if not name.startswith(DERIVED)
    }
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "architecture": json.dumps(describe(net, store)),
        "state": json.dumps(state),
        "recipe": json.dumps(net.recipe if recipe is None else _kept(net.recipe) | dict(recipe)),
    }
    try:
        _restore(metadata, store.tensors, check_against=net)
    except (RuntimeError, InputError) as error:
        raise InputError(
            "The network cannot be saved, because it would not load as it is now. Were its layers "
            f"changed after it was built? {error}"
        ) from error
    metadata["sha256"] = _digest(metadata, store.tensors)
    with atomic_write(path, overwrite) as temporary:
        temporary.write_bytes(safetensors.torch.save(store.tensors, metadata))


def _kept(recipe: Mapping[str, Any] | None) -> dict[str, Any]:
    """What ``assess`` and ``evaluate`` read of a recipe, which a new one must not drop."""
    return {key: value for key, value in (recipe or {}).items() if key in _READ_LATER}


class _OwnRandomNumbers(TorchFunctionMode):
    """Constructors draw first weights. In this thread, they get a generator that nobody shares."""

    def __init__(self) -> None:
        super().__init__()
        self.generator = torch.Generator()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _DRAWS.fullmatch(getattr(function, "__name__", "")) and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": self.generator}
        return function(*args, **kwargs)


def _restore(
    metadata: Mapping[str, str],
    tensors: Mapping[str, Tensor],
    check_against: nn.Module | None = None,
) -> Network | Denoiser:
    def fetch(entry: dict[str, Any]) -> Tensor:
        tensor = tensors[entry["tensor"]]
        return torch.view_as_complex(tensor) if entry.get("complex") else tensor

    architecture = json.loads(metadata["architecture"])
    state = {name: fetch(entry) for name, entry in json.loads(metadata["state"]).items()}
    for version in range(int(metadata["format_version"]), FORMAT_VERSION):
        architecture, state = MIGRATIONS[version](architecture, state)
    with _OwnRandomNumbers():
        net = build(with_later_arguments(architecture, state), fetch)
    if not isinstance(net, Network | Denoiser):
        raise InputError(f"it holds a {type(net).__name__}, not a network or a prior.")
    net.load_state_dict(with_later_weights(state, net.state_dict()), assign=True)
    net.recipe = json.loads(metadata["recipe"])
    if isinstance(check_against, Network) and isinstance(net, Network):
        _check_same_layers(check_against, net)
    return net


def _check_same_layers(original: Network, restored: Network) -> None:
    for index, (mine, theirs) in enumerate(zip(original.layers, restored.layers, strict=True)):
        if repr(mine) != repr(theirs):
            raise InputError(f"Layer {index + 1} is not what the constructor's arguments give.")


def load(source: str | os.PathLike[str], device: torch.device | str = "cpu") -> Any:
    """Open a checkpoint file, a training run's folder, or a shipped checkpoint by name.

    Nothing in the file is run: its types resolve through the registry. The network or prior
    comes in evaluation mode, with ``net.recipe`` as it was saved.
    """
    path = locate(source)
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            _check_format(metadata)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if metadata["sha256"] != _digest(metadata, tensors):
            # Build first: a limit that the file breaks says more than a checksum does.
            _restore(metadata, tensors)
            raise InputError("it is damaged: its contents do not match their checksum.")
        net = _restore(metadata, tensors)
    except InputError as error:
        raise InputError(f"Cannot load {path}: {error}") from error
    except (
        safetensors.SafetensorError,
        AttributeError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        reason = " ".join(str(error).split())[:200]
        raise InputError(
            f"Cannot load {path}: it is damaged or not a checkpoint ({reason})."
        ) from error
    return net.to(device).eval()


def locate(source: str | os.PathLike[str]) -> Path:
    """The file that a path, a run's folder or a shipped name stands for."""
    path, shipped = expand_home(source), shipped_checkpoints()
    for candidate in (path, path / "model.safetensors", shipped.get(str(source))):
        if candidate is not None and candidate.is_file():
            return candidate
    raise InputError(f"There is no checkpoint {path}. The shipped ones are: {', '.join(shipped)}.")


def _check_format(metadata: Mapping[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise InputError("it is a safetensors file, but not one that unrolled-vamp saved.")
    if metadata["format_version"] not in map(str, (*MIGRATIONS, FORMAT_VERSION)):
        raise InputError(
            f"its format version is {metadata['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade unrolled-vamp."
        )
