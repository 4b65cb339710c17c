"""A network compiled ahead of time for one input shape: the fastest path."""

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import TensorLike, as_tensor
from unrolled_vamp.networks.base import Network

_PACKED_FROM_SIGNALS = 32
"""The batch size from which the weights are packed in oneDNN's layout.

Packing halves the time of a batch's products on some CPUs, but slows those of a single signal.
"""


def freeze(net: Network, example: TensorLike) -> Callable[[TensorLike], Tensor]:
    """``net`` as one native function of y, for the shape, dtype and device of ``example``.

    No Python runs between the layers, which is most of the time for a single signal. The weights
    are copied in, and there is no gradient. It needs a C++ compiler and takes about a minute.

    >>> fast = freeze(net, y)  # doctest: +SKIP
    >>> x_hat = fast(y)  # doctest: +SKIP
    """
    from torch._inductor import aoti_compile_and_package, aoti_load_package

    operator = net.operator_for(None)
    example = operator.check_measurements(example).contiguous()
    if net.make_problem(example).y.is_complex():
        raise InputError("freeze takes real networks only: torch compiles no complex arithmetic.")
    is_batch = example.numel() >= _PACKED_FROM_SIGNALS * operator.rows
    options = {"freezing": example.is_cpu and is_batch}
    program = torch.export.export(copy.deepcopy(net).eval().requires_grad_(False), (example,))
    with tempfile.TemporaryDirectory() as folder:
        try:
            path = aoti_compile_and_package(
                program, package_path=str(Path(folder, "net.pt2")), inductor_configs=options
            )
        except RuntimeError as error:  # Compilers' failures share no narrower class.
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise InputError(
                f"Compiling failed: {reason}. freeze needs a C++ compiler, and on a GPU also "
                "Triton. The network itself runs without them."
            ) from error
        native = aoti_load_package(path)
    wanted = (tuple(example.shape), example.dtype, example.device)

    def frozen(y: TensorLike) -> Tensor:
        y = as_tensor(y, "y")
        # The native code checks nothing, and would read past a smaller input.
        if (given := (tuple(y.shape), y.dtype, y.device)) != wanted:
            raise InputError(f"The network was frozen for y of {wanted}, not {given}.")
        return native(y.detach().contiguous())

    return frozen
