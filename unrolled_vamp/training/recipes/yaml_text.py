"""A recipe's text as YAML 1.2, within limits. Reading it runs no code."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.scanner import ScannerError

from unrolled_vamp.core.errors import InputError

MAX_BYTES = 2**20
MAX_VALUES = 200_000


def read_tree(path: Path) -> dict[str, Any]:
    """The mapping in a recipe's file."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"a recipe is a YAML file of at most {MAX_BYTES:,} bytes.")
    text = path.read_bytes()
    try:
        _check(YAML(typ="safe", pure=True).compose(text), iter(range(MAX_VALUES)))
        # JSON writes the aliases out, so that a change to one part leaves the others as they are.
        tree = json.loads(json.dumps(YAML(typ="safe", pure=True).load(text), default=str))
    except MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        spacing = isinstance(error, ScannerError)
        hint = " Indent with plain spaces, and put one after each colon." if spacing else ""
        raise InputError(f"{line}{error.problem}.{hint}") from None
    except InputError:
        raise
    except RecursionError:
        raise InputError("it is nested too deeply, or refers to itself.") from None
    except (YAMLError, ValueError, TypeError, LookupError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"it is not YAML text in UTF-8 ({reason}).") from None
    if not isinstance(tree, dict):
        raise InputError("a recipe needs the keys model and data. See docs/training.md.")
    return tree


def _check(node: Node, budget: Iterator[int]) -> None:
    """Refuse typing errors that are valid YAML, and aliases that expand beyond the memory.

    Each node that is visited takes one item from ``budget``.
    """
    if next(budget, None) is None:
        raise InputError(
            f"its values and aliases expand to over {MAX_VALUES:,}. Use {{file: ...}}."
        )
    for item in node.value if isinstance(node, SequenceNode) else ():
        _check(item, budget)
    seen: set[str] = set()
    for key, value in node.value if isinstance(node, MappingNode) else ():
        if problem := _mistake(key, value.value == "", seen):
            raise MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        seen.add(key.value)
        _check(value, budget)


def _mistake(key: Node, has_no_value: bool, earlier_keys: set[str]) -> str | None:
    """What is wrong with a key, if anything. In braces, 0,05 and steps:2 make valueless keys."""
    if not isinstance(key, ScalarNode):
        return "a key must be a name"
    if key.value in earlier_keys:  # The library lets this pass beside a merge key.
        return f"{key.value!r} is given twice"
    if has_no_value and key.value[:1].isdigit():
        return (
            f"a comma splits a number before {key.value}. "
            "Use a decimal point, and no other separator"
        )
    if has_no_value and ":" in key.value:
        return f"{key.value!r} needs a space after the colon"
    return None
