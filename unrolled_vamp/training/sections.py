"""Sections of a recipe: settings that are checked alike, whether typed in YAML or in Python."""

import contextlib
import difflib
import hashlib
import inspect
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
    model_validator,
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
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise InputError(_explain(error)) from None

    @model_validator(mode="before")
    @classmethod
    def _refuse_slips(cls, fields: Any) -> Any:
        for key in fields if isinstance(fields, Mapping) else ():
            if key not in cls.model_fields:
                raise InputError(unknown("key", key, cls.model_fields))
            wanted = cls.model_fields[key].annotation
            if isinstance(fields[key], bool) and bool not in (wanted, *get_args(wanted)):
                raise InputError(f"{key}: must be a value, not {fields[key]}.")
        return fields

    def describe(self) -> dict[str, Any]:
        """The settings as JSON, for a checkpoint. An array appears as its shape and its hash."""
        return {name: _describe(getattr(self, name)) for name in type(self).model_fields}


class TaggedSection(Section):
    """A section that comes in several kinds. Any subclass that sets `kind` is known to recipes."""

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
            raise InputError(unknown("kind", kind, kinds))
        return kinds[kind](**{str(key): value for key, value in fields.items()})

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind or type(self).__name__} | super().describe()


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    """The message for a mistyped name."""
    names = sorted(known)
    close = difflib.get_close_matches(str(name).lower(), names, n=1)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    return f"unknown {what} {name!r}. {hint}Choose from {', '.join(names)}."


def build(tree: Any) -> Any:
    """Make what a registry tree describes, with each ``{"file": name}`` in it read as an array."""
    return registry.build(_read_files(_as_meant(tree))) if isinstance(tree, Mapping) else tree


def _as_meant(tree: Any) -> Any:
    """The tree with "10" as a number and "yes" as true, except in arguments that take text."""
    if isinstance(tree, str):
        for kind in (int, float, bool):
            with contextlib.suppress(ValidationError):
                return TypeAdapter(kind).validate_python(tree)
    if isinstance(tree, Mapping):
        texts = {"type", "file", *_text_arguments(str(tree.get("type")))}
        return {key: value if key in texts else _as_meant(value) for key, value in tree.items()}
    return [_as_meant(value) for value in tree] if isinstance(tree, list) else tree


def _text_arguments(type_name: str) -> list[str]:
    return [
        parameter.name
        for name, cls in registry.registered_types().items()
        if name.lower() == type_name.lower()
        for parameter in inspect.signature(getattr(cls, "from_config", cls)).parameters.values()
        if parameter.annotation in (str, str | None, "str", "str | None")
    ]


def _read_files(tree: Any) -> Any:
    if isinstance(tree, Mapping) and set(tree) == {"file"}:
        return _as_array(str(tree["file"]))
    if isinstance(tree, Mapping):
        return {key: _read_files(value) for key, value in tree.items()}
    return [_read_files(value) for value in tree] if isinstance(tree, list) else tree


def _as_array(value: Any) -> Tensor:
    named = isinstance(value, str | os.PathLike)
    return as_tensor(read_array(value) if named else _read_files(value))


Part = TypeVar("Part")
Built = Annotated[Part, BeforeValidator(build)]
"""A field that takes an object, or the registry tree that describes it."""
Array = Annotated[Tensor, BeforeValidator(_as_array)]
"""A field that takes an array, or the name of the file that holds it."""


def _describe(value: Any) -> Any:
    if isinstance(value, Section):
        return value.describe()
    if isinstance(value, Tensor | np.ndarray):
        array = np.ascontiguousarray(as_tensor(value).numpy(force=True))
        return {"shape": list(array.shape), "sha256": hashlib.sha256(array.data).hexdigest()[:16]}
    if isinstance(value, Mapping):
        return {str(key): _describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_describe(item) for item in value]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    try:
        return _describe(registry.describe(value))
    except InputError:  # not registered: it can train, and only its name is on record
        return type(value).__name__


def _explain(error: ValidationError) -> str:
    first = error.errors(include_url=False)[0]
    steps = [f"item {step + 1}" if isinstance(step, int) else step for step in first["loc"]]
    place = "".join(f"{step}: " for step in steps if "[" not in step)
    if first["type"] == "value_error":
        return f"{place}{first['ctx']['error']}"
    if first["type"] == "missing":
        return f"{place}this key is required."
    return f"{place}{first['msg'].replace('Input should', 'must')}, not {first['input']!r:.60}."
