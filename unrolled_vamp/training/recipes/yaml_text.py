"""YAML as people mean it, within limits. It builds only numbers, text, lists and mappings."""

import re
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import yaml

from unrolled_vamp.core.errors import InputError

MAX_BYTES = 2**20
MAX_VALUES = 200_000


class _Loader(yaml.SafeLoader):
    """PyYAML by itself takes 1e-2 for text and 010 for 8, and drops a repeated key."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen: set[str] = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                if problem := _mistake(key.value, value.value == "", seen):
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if node.value.isdigit() else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)


def _mistake(key: str, has_no_value: bool, earlier_keys: set[str]) -> str | None:
    if key in earlier_keys:
        return f"{key!r} is given twice"
    if has_no_value and key[:1].isdigit():
        return f"a comma splits a number before {key}. Use a decimal point, and no other separator"
    if has_no_value and ":" in key:
        return f"{key!r} needs a space after the colon"
    return None


def read_tree(path: Path) -> dict[str, Any]:
    """The mapping in a recipe's file."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"a recipe is a YAML file of at most {MAX_BYTES:,} bytes.")
    try:
        tree = _unshare(yaml.load(path.read_bytes(), _Loader), iter(range(MAX_VALUES)))
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        spacing = isinstance(error, yaml.scanner.ScannerError)
        hint = " Indent with plain spaces, and put one after each colon." if spacing else ""
        raise InputError(f"{line}{error.problem}.{hint}") from None
    except InputError:
        raise
    except RecursionError:
        raise InputError("it is nested too deeply, or refers to itself.") from None
    except (yaml.YAMLError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"it is not YAML text in UTF-8 ({reason}).") from None
    if not isinstance(tree, dict):
        raise InputError("a recipe needs the keys model and data. See docs/training.md.")
    return tree


def _unshare(tree: Any, budget: Iterator[int]) -> Any:
    """A copy with YAML's aliases written out, which could multiply a small file beyond memory."""
    if next(budget, None) is None:
        raise InputError(
            f"its values and aliases expand to over {MAX_VALUES:,}. Use {{file: ...}}."
        )
    if isinstance(tree, dict):
        return {str(key): _unshare(value, budget) for key, value in tree.items()}
    return [_unshare(item, budget) for item in tree] if isinstance(tree, list | tuple) else tree
