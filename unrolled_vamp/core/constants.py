"""A cache of scalar tensors, which makes a forward pass on one small signal faster."""

import torch
from torch import Tensor

from unrolled_vamp.core.tensors import is_concrete, real_dtype

_CACHE_SIZE = 4096  # Training makes new values at every step, so the cache must be bounded.
_cache: dict[tuple[float, torch.dtype], Tensor] = {}


def constant(value: float, like: Tensor) -> Tensor:
    """``value`` as a scalar tensor in the precision of ``like``. It is shared: never write to it.

    On small tensors, an operation with a Python number takes three times as long as one with a
    tensor, because torch converts the number each time.
    """
    if torch.compiler.is_compiling() or not like.is_cpu or type(like) is not Tensor:
        return torch.full((), value, dtype=real_dtype(like), device=like.device)
    if (cached := _cache.get((value, like.dtype))) is not None:
        return cached
    with torch.inference_mode(False):  # Autograd could not use an inference tensor later.
        scalar = torch.tensor(value, dtype=real_dtype(like), device="cpu")
    if len(_cache) >= _CACHE_SIZE:
        _cache.clear()
    # A tensor that was made while torch traces or transforms a function is not valid afterwards.
    if type(scalar) is Tensor and is_concrete(scalar):
        _cache[value, like.dtype] = scalar
    return scalar
