"""The registry of types that checkpoints and recipes may name.

A file holds only names and arguments. Loading it calls registered constructors and no other code.
"""

import collections
import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import as_tensor
from unrolled_vamp.core.values import FixedArray, Tunable

Registered = TypeVar("Registered", bound=type)

# The classes of each family, by name. The family `object` holds those that checkpoints may name.
_REGISTRY: dict[type, dict[str, type]] = collections.defaultdict(dict)
_PACKAGES = ("operators", "priors", "denoisers", "likelihoods", "networks", "training", "tasks")


def register(cls: Registered) -> Registered:
    """Let checkpoints and recipes name this class.

    An object is saved as its constructor's arguments, each read from the attribute of the same
    name, plus its state dict. Define ``config(self) -> dict`` where that is not enough, and the
    class method ``from_config(cls, **config)`` where the constructor does not take that dict.
    """
    enter(object, cls.__name__, cls)
    return cls


def enter(family: type, name: str, cls: type) -> None:
    """Register a class under a name, within a family.

    The family is ``object`` for the types in checkpoints, or the base class of a section of a
    recipe.
    """
    taken = _REGISTRY[family].get(name)
    if taken and taken.__module__ != cls.__module__ and _is_built_in(taken):
        raise InputError(f"The name {name} is taken by the library. Choose another.")
    _REGISTRY[family][name] = cls


def _is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("unrolled_vamp.")


@functools.cache
def registered_types(family: type = object) -> Mapping[str, type]:
    """A family's classes by name. Built-in ones register when their modules are imported."""
    # Opening a checkpoint must not import Lightning, and nothing here may import scikit-learn.
    skipped = ("regression", "training") if family is object else ("regression",)

    def import_all(parent: str, name: str) -> None:
        if name not in skipped:
            module = importlib.import_module(f"{parent}.{name}")
            for child in pkgutil.iter_modules(getattr(module, "__path__", [])):
                import_all(module.__name__, child.name)

    for package in _PACKAGES:
        import_all("unrolled_vamp", package)
    return _REGISTRY[family]


def _inline(tensor: Tensor) -> Any:
    if tensor.is_complex():
        return {"real": tensor.real.tolist(), "imag": tensor.imag.tolist()}
    return tensor.tolist()


def describe(thing: Any, store: Callable[[Tensor], Any] = _inline) -> Any:
    """The JSON tree from which :func:`build` makes the object again, as first constructed.

    ``store`` gives the tree's entry for a tensor; by default its values are written out.

    >>> from unrolled_vamp import BernoulliGaussian
    >>> describe(BernoulliGaussian(0.1))
    {'type': 'BernoulliGaussian', 'density': 0.1, 'variance': 1.0}
    """
    if thing is None or isinstance(thing, bool | int | float | str):
        return thing
    if isinstance(thing, Tunable):
        return describe(thing.initial, store)
    if isinstance(thing, FixedArray):
        return store(thing.value)
    if isinstance(thing, Tensor):
        return store(thing.detach())
    if isinstance(thing, list | tuple):
        return [describe(item, store) for item in thing]
    name = type(thing).__name__
    if _REGISTRY[object].get(name) is not type(thing):
        if _is_built_in(type(thing)):
            raise InputError(
                f"A {name} cannot be saved. If it is the operator, build the network with None "
                "and give it to each call."
            )
        raise InputError(
            f"{name} is not a registered type, so it cannot be saved. Define it as a class of your "
            "own and decorate that with @unrolled_vamp.register."
        )
    return {"type": name} | {key: describe(item, store) for key, item in _config(thing).items()}


def _config(thing: Any) -> dict[str, Any]:
    if callable(getattr(thing, "config", None)):
        return dict(thing.config())
    parameters = inspect.signature(type(thing)).parameters.values()
    names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if missing := [name for name in names if not hasattr(thing, name)]:
        raise InputError(
            f"{type(thing).__name__} cannot be saved: keep its argument {missing[0]!r} in an "
            "attribute of that name, or give it a config() method that returns its arguments."
        )
    return {name: getattr(thing, name) for name in names}


def build(tree: Any, fetch: Callable[[dict[str, Any]], Tensor] | None = None) -> Any:
    """Make the object that a tree describes. ``fetch`` resolves its ``{"tensor": ...}`` entries.

    >>> float(build({"type": "SoftThreshold", "threshold": 1.14}).threshold)
    1.14
    """
    if isinstance(tree, list):
        return [build(item, fetch) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if fetch and "tensor" in tree:
        return fetch(tree)
    if tree.keys() == {"real", "imag"}:
        return as_tensor(tree["real"]) + 1j * as_tensor(tree["imag"])
    types = registered_types()
    spellings = {known.lower(): known for known in types} | {known: known for known in types}
    name = spellings.get(given := str(tree.get("type")), spellings.get(given.lower()))
    if name is None:
        raise InputError(
            f"Unknown type {given!r}. If it is your own, first import the module that defines it. "
            f"The known types are: {', '.join(sorted(types))}."
        )
    constructor = getattr(types[name], "from_config", types[name])
    arguments = {key: build(item, fetch) for key, item in tree.items() if key != "type"}
    signature = inspect.signature(constructor)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(f"{name}: {error}. It takes: {', '.join(signature.parameters)}.") from None
    for key, parameter in signature.parameters.items():
        # Any text counts as true, so a misspelt "false" would pass unseen.
        if parameter.annotation in (bool, "bool") and isinstance(arguments.get(key), str):
            raise InputError(f"{name}: {key} must be true or false, not {arguments[key]!r}.")
    return constructor(**arguments)
