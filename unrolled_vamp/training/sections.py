"""Sections of a recipe: settings that are checked alike, whether typed in YAML or in Python."""

import contextlib
import difflib
import hashlib
import inspect
import json
import os
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_args

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    TypeAdapter,
    ValidationError,
)
from torch import Tensor

from unrolled_vamp.core import registry
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import as_tensor
from unrolled_vamp.io.arrays import read_array


class Section(BaseModel):
    """Settings whose unknown keys and impossible values raise one `InputError` that names them."""

    model_config = ConfigDict(extra="forbid", arbitrary_types_allowed=True, allow_inf_nan=False)

    def __init__(self, /, **fields: Any) -> None:
        known = type(self).model_fields
        for key, value in fields.items():
            if key not in known:
                raise InputError(_unknown("key", key, known))
            wanted = known[key].annotation
            # Pydantic would take true for the number 1.
            if isinstance(value, bool) and bool not in (wanted, *get_args(wanted)):
                raise InputError(f"{key}: must be a value, not {value}.")
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise InputError(_explain(error)) from None

    def describe(self) -> dict[str, Any]:
        """The settings as JSON, for a checkpoint. An array appears as its shape and its hash."""
        return json.loads(json.dumps(dict(self), default=_as_json))


def without_unset(settings: Any) -> Any:
    """Described settings without those that are None, which equal ones that are left out."""
    if not isinstance(settings, dict):
        return settings
    return {key: without_unset(value) for key, value in settings.items() if value is not None}


class TaggedSection(Section):
    """A section of several kinds, such as a loss. Recipes name each subclass by its `kind`."""

    kind: ClassVar[str] = ""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if vars(cls).get("kind"):
            family = next(base for base in cls.__mro__ if TaggedSection in base.__bases__)
            registry.enter(family, cls.kind, cls)

    @classmethod
    def choose(cls, value: Any) -> Self:
        """Make the subclass that ``"name"`` or ``{"kind": "name", ...}`` asks for."""
        if isinstance(value, cls):
            return value
        kinds = registry.registered_types(cls)
        fields = dict(value) if isinstance(value, Mapping) else {"kind": value}
        if "kind" not in fields:
            raise InputError(f"the key 'kind' is missing. Choose from {', '.join(sorted(kinds))}.")
        kind = str(fields.pop("kind"))
        if kind not in kinds:
            raise InputError(_unknown("kind", kind, kinds))
        return kinds[kind](**{str(key): value for key, value in fields.items()})

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind or type(self).__name__} | super().describe()


def _unknown(what: str, name: object, known: Iterable[str]) -> str:
    """The message for a mistyped name."""
    names = sorted(known)
    close = difflib.get_close_matches(str(name).lower(), names, n=1)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    return f"unknown {what} {name!r}. {hint}Choose from {', '.join(names)}."


def build(tree: Any) -> Any:
    """Make what a registry tree describes, with each ``{"file": name}`` in it read as an array."""
    return registry.build(_resolve(tree)) if isinstance(tree, Mapping) else tree


def _resolve(tree: Any) -> Any:
    """The tree with its files read, and with text such as "10" or "yes" as a number or a flag.

    An argument that takes text keeps its text.
    """
    if isinstance(tree, str):
        for kind in (int, float, bool):
            with contextlib.suppress(ValidationError):
                return TypeAdapter(kind).validate_python(tree)
    if isinstance(tree, Mapping) and set(tree) == {"file"}:
        return as_tensor(read_array(str(tree["file"])))
    if isinstance(tree, Mapping):
        texts = {"type", *_text_arguments(str(tree.get("type")))}
        return {key: value if key in texts else _resolve(value) for key, value in tree.items()}
    return [_resolve(value) for value in tree] if isinstance(tree, list) else tree


def _text_arguments(type_name: str) -> list[str]:
    """The names of the constructor's arguments that are annotated as text."""
    return [
        parameter.name
        for name, cls in registry.registered_types().items()
        if name.lower() == type_name.lower()
        for parameter in inspect.signature(getattr(cls, "from_config", cls)).parameters.values()
        if parameter.annotation in (str, str | None, "str", "str | None")
    ]


def _as_array(value: Any) -> Tensor:
    return as_tensor(read_array(value) if isinstance(value, str | os.PathLike) else build(value))


Part = TypeVar("Part")
Built = Annotated[Part, BeforeValidator(build)]
"""A field that takes an object, or the registry tree that describes it."""
Array = Annotated[Tensor, BeforeValidator(_as_array)]
"""A field that takes an array, or the name of the file that holds it."""


def _as_json(value: Any) -> Any:
    """What stands in a checkpoint's recipe for a setting that JSON cannot hold."""
    if isinstance(value, Section):
        return value.describe()
    if isinstance(value, Tensor | np.ndarray):
        array = np.ascontiguousarray(as_tensor(value).numpy(force=True))
        return {"shape": list(array.shape), "sha256": hashlib.sha256(array.data).hexdigest()[:16]}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    try:
        return registry.describe(value)
    except InputError:  # An object of an unregistered type can be used, and only its name is kept.
        return type(value).__name__


def _explain(error: ValidationError) -> str:
    """Pydantic's first complaint, after the keys that lead to it: "stages: item 1: steps: ..."."""
    first = error.errors(include_url=False)[0]
    steps = [f"item {step + 1}" if isinstance(step, int) else step for step in first["loc"]]
    place = "".join(f"{step}: " for step in steps if "[" not in step)
    if first["type"] == "value_error":
        return f"{place}{first['ctx']['error']}"
    if first["type"] == "missing":
        return f"{place}this key is required."
    return f"{place}{first['msg'].replace('Input should', 'must')}, not {first['input']!r:.60}."
