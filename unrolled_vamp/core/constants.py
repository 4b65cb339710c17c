"""Numbers as tensors that are made once. On one signal, setting up an operation is its cost."""

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import is_concrete, real_dtype

_MOST = 4096
_made: dict[tuple[float, torch.dtype], Tensor] = {}


def constant(value: float, like: Tensor) -> Tensor:
    """``value`` in the precision of ``like``, with no axes. Never write to it.

    An operation with a Python number takes three times as long, since it is converted each time.
    """
    if torch.compiler.is_compiling() or not like.is_cpu or type(like) is not Tensor:
        return torch.full((), value, dtype=real_dtype(like), device=like.device)
    if (known := _made.get((value, like.dtype))) is not None:
        return known
    with torch.inference_mode(False):
        made = torch.tensor(value, dtype=real_dtype(like), device="cpu")
    if len(_made) >= _MOST:
        _made.clear()
    if type(made) is Tensor and is_concrete(made):
        _made[value, like.dtype] = made
    return made
