"""Small tensor operations that treat real and complex data alike."""

import contextlib
import zlib
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from unrolled_vamp.core.entries import entries

TensorLike = Tensor | ArrayLike
DOUBLES = (torch.float64, torch.complex128)
_SPARED_ENTRIES = 2**13  # Below this, asking takes longer than fresh memory does.
# Only AMD has SSE4a. There MKL, which is behind `@`, leaves AVX-512 unused, and oneDNN does not.
_PREFERS_ONEDNN = all(map(torch.cpu.get_capabilities().get, ("sse4a", "avx512_f")))
_ONEDNN_ROWS, _ONEDNN_ENTRIES = 96, (2**15, 2**19)  # where it repays repacking the matrix


def as_tensor(array: Any, name: str = "the array") -> Tensor:
    """Return a dense floating-point tensor, real or complex. Integers take torch's default dtype.

    It takes arrays, data frames, sparse matrices, linear operators and ensembles.
    """
    tensor = entries(array, name)
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor
    return tensor.to(torch.get_default_dtype())


def is_double(tensor: Tensor) -> bool:
    """Whether the tensor is float64 or complex128."""
    return tensor.dtype in DOUBLES


def real_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype of the variances that go with this tensor: float64 or float32, never less."""
    return torch.float64 if is_double(tensor) else torch.float32


def to_complex(tensor: Tensor) -> Tensor:
    """The same values, complex, in the same precision."""
    return tensor.to(torch.complex128 if is_double(tensor) else torch.complex64)


def to_double(tensor: Tensor) -> Tensor:
    """The same values as float64 or complex128."""
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def to_precision(tensor: Tensor, like: Tensor) -> Tensor:
    """The same values, still real or complex, in the precision of ``like``."""
    if is_double(like):
        return to_double(tensor)
    return tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)


def abs2(tensor: Tensor) -> Tensor:
    """|z|², with a finite gradient at zero."""
    if tensor.is_complex():
        return tensor.real.square() + tensor.imag.square()
    return tensor * tensor


def decibels(ratio: Tensor) -> Tensor:
    """10 log₁₀ in double precision, with an exact zero at −400 dB."""
    return 10 * ratio.double().clamp_min(1e-40).log10()


def matmul(rows: Tensor, matrix: Tensor) -> Tensor:
    """``rows @ matrix``, where one may be real and the other complex, and never in TF32."""
    if _rounds_products(rows.is_cuda) and not is_double(rows):
        return to_precision(matmul(to_double(rows), to_double(matrix)), rows)
    if _PREFERS_ONEDNN and rows.ndim == 2 == matrix.ndim and _suits_onednn(rows, matrix):
        return _as_convolution(rows, matrix)
    if rows.dtype is matrix.dtype or rows.is_complex() == matrix.is_complex():
        return rows @ matrix
    if rows.is_complex():
        return torch.complex(rows.real @ matrix, rows.imag @ matrix)
    return to_complex(rows) @ matrix


def _suits_onednn(rows: Tensor, matrix: Tensor) -> bool:
    return (
        not torch.compiler.is_exporting()
        and rows.shape[0] >= _ONEDNN_ROWS
        and rows.is_cpu
        and rows.dtype is matrix.dtype is torch.float32
        and _ONEDNN_ENTRIES[0] <= matrix.numel() <= _ONEDNN_ENTRIES[1]
        and _convolves_exactly()
    )


def _as_convolution(rows: Tensor, matrix: Tensor) -> Tensor:
    """The product as a 1×1 convolution. The dilation changes nothing, but selects oneDNN."""
    pixels = rows[None, None].permute(0, 3, 1, 2)
    if matrix.is_contiguous():
        product = functional.conv_transpose2d(pixels, matrix[..., None, None], dilation=2)
    else:
        product = functional.conv2d(pixels, matrix.T[..., None, None], dilation=2)
    return product.permute(0, 2, 3, 1).flatten(0, 2)


@torch.compiler.assume_constant_result
def _convolves_exactly() -> bool:
    mkldnn: Any = torch.backends.mkldnn
    return mkldnn.enabled and mkldnn.conv.fp32_precision in ("none", "ieee")


@torch.compiler.assume_constant_result
def _rounds_products(on_gpu: bool) -> bool:
    """Whether torch has been told to multiply float32 in fewer bits, as Lightning advises."""
    backend = torch.backends.cuda if on_gpu else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("tf32", "bf16")


def is_concrete(tensor: Tensor) -> bool:
    """Whether the values can be read: not under compile, export or a ``torch.func`` transform."""
    return not torch.compiler.is_compiling() and torch.func.debug_unwrap(tensor) is tensor


def full_precision(like: Tensor) -> contextlib.AbstractContextManager[Any]:
    """A context in which autocast is off on this tensor's device.

    The Onsager step subtracts nearly equal numbers, which 16 bits cannot tell apart.
    """
    if not like.is_meta and torch.is_autocast_enabled(like.device.type):
        return torch.autocast(like.device.type, enabled=False)
    return contextlib.nullcontext()


def is_eager_on_cpu(tensor: Tensor) -> bool:
    """Whether a forward pass may look at the values: they are concrete, and no GPU must wait."""
    return tensor.is_cpu and is_concrete(tensor)


def may_be_differentiated(tensor: Tensor) -> bool:
    """Whether a derivative in this tensor can be asked for, in reverse or in forward mode."""
    if tensor.requires_grad or not is_concrete(tensor):
        return True
    return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def reusable_buffer(temporary: Tensor, *operands: Tensor) -> Tensor | None:
    """A temporary that is no longer needed, as the ``out=`` of an operation on it, where allowed.

    Memory that is still in cache makes an elementwise pass several times faster than fresh memory.
    ``operands`` are the operation's other inputs, unless the temporary was computed from them.
    """
    if torch.compiler.is_compiling() or temporary.numel() < _SPARED_ENTRIES:
        return None
    return None if any(map(may_be_differentiated, (temporary, *operands))) else temporary


def seeded(seed: int | torch.Generator | None, purpose: str = "") -> torch.Generator | None:
    """A generator for a seed. A generator, or None for torch's global one, passes through.

    Each ``purpose`` has a stream of its own, or a signal and a matrix that are both drawn with
    seed 0 would hold the same numbers.
    """
    if seed is None or isinstance(seed, torch.Generator):
        return seed
    return torch.Generator().manual_seed(zlib.crc32(f"{purpose}:{int(seed)}".encode()))
