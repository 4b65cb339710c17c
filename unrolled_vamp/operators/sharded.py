"""A matrix whose rows lie on several processes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed

from unrolled_vamp.core.checks import check_detached
from unrolled_vamp.core.entries import Map
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.shapes import broadcasts_to
from unrolled_vamp.core.tensors import TensorLike, as_tensor, to_complex
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.convert import as_operator
from unrolled_vamp.operators.streamed import LargeMatrix, Streamed

# The ranks' vectors may differ in length by this share. Rounding gives less, and any more means
# that the ranks are solving different problems.
_AGREEMENT = 0.01


class Sharded(LargeMatrix):
    """A = [A₀; A₁; ...], where rank k of ``torch.distributed`` holds only the rows Aₖ.

        A x = [A₀ x; A₁ x; ...];    Aᴴ y = Σ Aₖᴴ yₖ

    Every rank makes the same calls with the same arguments, except that y (*batch, Mₖ) and its
    weights are those of its own rows. So is ``operator(x)``. Every rank gets the whole estimate.

    y is tiny beside A, so a call gathers it once. Each rank then runs the same solver on the whole
    problem, whose shapes the operator has, and the ranks share only the work of the products.

    Args:
        matrix: this rank's rows, as any matrix or operator. An array is never copied.
        rows: this rank's rows of an array that holds more, such as an ``h5py.Dataset``.

    >>> distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    >>> Sharded(torch.tensor([[1.0, 2.0]]))(torch.ones(2))
    tensor([3.])
    >>> distributed.destroy_process_group()
    """

    local: Operator
    """This rank's rows."""

    def __init__(self, matrix: Any, rows: slice | None = None) -> None:
        if not distributed.is_initialized():
            raise InputError("Call torch.distributed.init_process_group before making a Sharded.")
        local: Any = None

        def describe() -> tuple[int, tuple[int, ...], bool, float]:
            nonlocal local
            local = _own_operator(matrix, rows)
            energy = float(local.energy(torch.empty(0, dtype=torch.float64, device=local.device)))
            return local.output_shape[0], local.input_shape, local.is_complex, energy

        counts, shapes, is_complex, energies = zip(*_from_every_rank(describe), strict=True)
        if len(set(shapes)) > 1:
            raise InputError(f"The ranks' rows must have one length, but they have {[*shapes]}.")
        like = torch.tensor(1j if any(is_complex) else 1.0, device=local.device)
        super().__init__((sum(counts), shapes[0][0]), sum(energies), like)
        start = sum(counts[: distributed.get_rank()])
        self.own = slice(start, start + local.output_shape[0])
        # It is no submodule, so nothing that looks through those sees a difference between ranks.
        vars(self)["local"] = local

    def entrywise(self, function: Map) -> Operator | None:
        local = self.local.entrywise(function)
        return None if any(_from_every_rank(lambda: local is None)) else Sharded(local)

    def forward(self, x: TensorLike) -> Tensor:
        """This rank's rows of A x."""
        return self.local(x)

    def adjoint(self, y: TensorLike) -> Tensor:
        """Aᴴ y, from each rank's own rows of y."""
        return super().adjoint(assembled(self, self.check_measurements(y), None)[0])

    def check_measurements(self, y: TensorLike) -> Tensor:
        """y as a tensor. Its shape is checked when it is gathered, so that every rank raises."""
        return as_tensor(y, "y")

    def multiply(self, values: Tensor, is_adjoint: bool) -> Tensor:
        _check_in_step(is_adjoint, values)
        values = to_complex(values) if self.is_complex else values
        if is_adjoint:
            result = self.local.adjoint_product(values[..., self.own]).contiguous()
        else:
            result = values.new_zeros(*values.shape[:-1], self.rows)
            result[..., self.own] = self.local.product(values)
        distributed.all_reduce(result)
        return result


def assembled(operator: Operator, y: Tensor, weights: Any) -> tuple[Tensor, Any, slice]:
    """The whole y and its weights, and where the given ones lie along their last axis.

    Only a :class:`Sharded` operator has anything to gather, and it takes a whole y as it is.
    """
    if not isinstance(operator, Sharded) or y.shape[-1:] == operator.output_shape:
        return y, weights, slice(None)

    def own_rows() -> tuple[Tensor, Tensor]:
        own = check_detached("y", operator.local.check_measurements(y))
        given = check_detached("weights", 1.0 if weights is None else weights)
        if not broadcasts_to(given.shape, own.shape):
            raise InputError(
                f"weights has shape {tuple(given.shape)}, but y has shape {tuple(own.shape)}."
            )
        return own.cpu().clone(), given.cpu().expand(own.shape).clone()

    _check_in_step(2, y.new_empty(0))
    parts = _from_every_rank(own_rows)
    if len(batches := {tuple(part.shape[:-1]) for part, _ in parts}) > 1:
        raise InputError(f"The ranks' y must have one batch shape, but they have {[*batches]}.")
    whole, weights = (torch.cat(each, -1).to(y.device) for each in zip(*parts, strict=True))
    return whole, None if (weights == 1).all() else weights, operator.own


def _own_operator(matrix: Any, rows: slice | None) -> Operator:
    """The operator of one rank's rows."""
    is_array = hasattr(matrix, "__array__") and not hasattr(matrix, "iloc")
    if rows is not None or (is_array and getattr(matrix, "layout", torch.strided) == torch.strided):
        return Streamed(matrix, rows or slice(None))
    local = as_operator(matrix, solves=False)
    is_vector = len(local.input_shape) == len(local.output_shape) == 1
    if not is_vector or local.batch_shape or local.real_signals or local.has_gradient:
        raise InputError("Sharded takes the rows of one fixed matrix, between vectors.")
    return local


def _from_every_rank(make: Callable[[], Any]) -> list[Any]:
    """Each rank's ``make()``. Bad input on one rank raises on all, so that none is left waiting."""
    results: list[Any] = [None] * distributed.get_world_size()
    try:
        own = make()
    except (InputError, OSError) as error:
        own = InputError(f"On rank {distributed.get_rank()}: {error}")
    distributed.all_gather_object(results, own)
    if errors := [result for result in results if isinstance(result, InputError)]:
        raise errors[0]
    return results


def _check_in_step(exchange: int, values: Tensor) -> None:
    """Raise on every rank, unless all are about to make this kind of exchange with these values."""
    length = float(torch.linalg.vector_norm(values).nan_to_num())
    own = torch.tensor([exchange, values.nbytes, length], dtype=torch.float64, device=values.device)
    distributed.all_reduce(bounds := torch.stack([own, -own]), distributed.ReduceOp.MAX)
    if (bounds.sum(0) > bounds[0] * own.new_tensor([0, 0, _AGREEMENT])).any():
        raise InputError(
            "The ranks are out of step. Give each the same prior, noise variance and other "
            "arguments, and run them on machines of one kind, with one number of threads."
        )
