"""Small tensor operations that treat real and complex data alike."""

import contextlib
import math
import zlib
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.nn import functional
from typing_extensions import TypeAliasType

from unrolled_vamp.core.entries import entries

# A named alias, so that `help` shows the name and not the long union behind it.
TensorLike = TypeAliasType("TensorLike", Tensor | ArrayLike)
DOUBLES = (torch.float64, torch.complex128)
# The sizes below were chosen by timing. For a temporary with fewer entries than this, checking
# whether it may be overwritten takes longer than allocating a new one.
_MIN_REUSED_ENTRIES = 2**13
# On AMD processors (the only ones with SSE4a), torch's `@` calls MKL, which leaves AVX-512 unused.
# oneDNN does use it, but must first repack the matrix. That pays from this many rows on, for a
# matrix whose number of entries is in this range.
_PREFERS_ONEDNN = all(map(torch.cpu.get_capabilities().get, ("sse4a", "avx512_f")))
_ONEDNN_ROWS, _ONEDNN_ENTRIES = 96, (2**15, 2**19)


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


def split_parts(values: Tensor) -> Tensor:
    """The real part and, of complex values, the imaginary part, along a new first axis."""
    return torch.stack([values.real, values.imag]) if values.is_complex() else values.unsqueeze(0)


def join_parts(parts: Tensor) -> Tensor:
    """The inverse of :func:`split_parts`."""
    return torch.complex(*parts) if len(parts) == 2 else parts[0]


def abs2(tensor: Tensor) -> Tensor:
    """|z|², with a finite gradient at zero."""
    if tensor.is_complex():
        return tensor.real.square() + tensor.imag.square()
    return tensor * tensor


def decibels(ratio: Tensor) -> Tensor:
    """10 log₁₀ in double precision, with an exact zero at −400 dB."""
    return 10 * ratio.double().clamp_min(1e-40).log10()


def matmul(rows: Tensor, matrix: Tensor) -> Tensor:
    """``rows @ matrix``, where one may be real and the other complex, never in fewer bits."""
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
    """Whether oneDNN computes this product faster than ``@`` does, and as exactly."""
    return (
        not torch.compiler.is_exporting()
        and _is_known_true(rows.shape[0] >= _ONEDNN_ROWS)
        and rows.is_cpu
        and rows.dtype is matrix.dtype is torch.float32
        and _is_known_true(matrix.numel() >= _ONEDNN_ENTRIES[0])
        and _is_known_true(matrix.numel() <= _ONEDNN_ENTRIES[1])
        and _convolves_exactly()
    )


def _is_known_true(condition: bool) -> bool:
    """A condition on sizes. Under compilation, it counts only if it holds for all dynamic sizes.

    Branching on the condition itself would restrict the compiled code to some of those sizes.
    """
    if not torch.compiler.is_compiling():
        return condition
    # This module imports SymPy, which is slow, so only compilation loads it.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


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
    """Whether oneDNN is enabled, and has not been told to convolve float32 in fewer bits."""
    mkldnn: Any = torch.backends.mkldnn
    return mkldnn.enabled and mkldnn.conv.fp32_precision in ("none", "ieee")


@torch.compiler.assume_constant_result
def _rounds_products(on_gpu: bool) -> bool:
    """Whether torch would multiply float32 in fewer bits: under autocast, or if set to TF32."""
    backend = torch.backends.cuda if on_gpu else torch.backends.mkldnn
    under_autocast = torch.is_autocast_enabled("cuda" if on_gpu else "cpu")
    return under_autocast or backend.matmul.fp32_precision in ("tf32", "bf16")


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
    return tensor.requires_grad or not is_concrete(tensor) or needs_gradient(tensor)


def needs_gradient(tensor: Tensor) -> bool:
    """Whether autograd is tracking this tensor at the moment, in reverse or in forward mode."""
    in_reverse_mode = tensor.requires_grad and torch.is_grad_enabled()
    return in_reverse_mode or unpack_dual(tensor).tangent is not None


def reusable_buffer(temporary: Tensor, *operands: Tensor) -> Tensor | None:
    """``temporary`` if it may be overwritten as the ``out=`` of an operation on it, or else None.

    Memory that is still in cache makes an elementwise pass several times faster than fresh memory.
    But autograd does not support ``out=``, so the answer is None if any input may be
    differentiated. ``operands`` are the operation's other inputs. Leave out those from which
    ``temporary`` was computed.
    """
    if torch.compiler.is_compiling() or temporary.numel() < _MIN_REUSED_ENTRIES:
        return None
    return None if any(map(may_be_differentiated, (temporary, *operands))) else temporary


def normal_like(z: Tensor, generator: torch.Generator | None) -> Tensor:
    """Standard normal entries, complex if z is, that are the same on any device."""
    return torch.randn(z.shape, dtype=z.dtype, generator=generator).to(z.device)


def chirp(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """cos(n²) in double precision. It serves an iteration as a random start would, with no draw."""
    places = torch.arange(math.prod(shape), dtype=torch.float64, device=device)
    return places.square().cos().reshape(shape)


def seeded(seed: int | torch.Generator | None, purpose: str = "") -> torch.Generator | None:
    """A generator for a seed. A generator, or None for torch's global one, is returned as it is.

    Each ``purpose`` has a random stream of its own. Otherwise a signal and a matrix that are both
    drawn with seed 0 would hold the same numbers.
    """
    if seed is None or isinstance(seed, torch.Generator):
        return seed
    return torch.Generator().manual_seed(zlib.crc32(f"{purpose}:{int(seed)}".encode()))
