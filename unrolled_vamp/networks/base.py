"""The one loop over layers."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from unrolled_vamp.core.checks import check_number
from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Message, resolution
from unrolled_vamp.core.tensors import (
    TensorLike,
    abs2,
    as_tensor,
    is_at_hand,
    real_dtype,
    to_complex,
    to_precision,
)
from unrolled_vamp.networks.trace import Trace, record
from unrolled_vamp.operators.base import Measurement, Operator
from unrolled_vamp.operators.convert import as_operator

# Once it has freed a block this large, glibc keeps smaller ones instead of returning them to the
# system, and the layers' temporaries stop costing page faults. The block is never touched.
torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")

_PIECE_ENTRIES = 2**19
_PIECE_SIGNALS = 256  # With fewer, a matrix product waits for memory.


class Network(nn.Module):
    """A stack of layers, each a step ``layer(state, measurement) -> state``, and their operator.

    Subclasses call :meth:`stack` and define :meth:`start`. A state has an ``estimate`` and the
    ``noisy`` message that gave it.
    """

    solves: bool = True
    """Whether the layers use the operator's LMMSE solve, and so need a noise variance."""
    is_complex: bool = False
    """Whether estimates are complex even for real A and y."""
    activation_checkpointing: bool = False
    """Whether to recompute each layer in the backward pass instead of keeping its activations."""
    recipe: dict[str, Any] | None = None
    """How the network was trained, if it was loaded from a checkpoint that says."""

    def __init__(self, matrix: Any, noise_variance: float | None = None) -> None:
        super().__init__()
        self.noise_variance = (
            None if noise_variance is None else check_number("noise_variance", noise_variance, 0)
        )
        self.operator = None if matrix is None else as_operator(matrix, self.solves)
        self.layers = nn.ModuleList()

    @property
    def depth(self) -> int:
        """The number of layers."""
        return len(self.layers)

    @property
    def denoiser(self) -> Denoiser:
        """The first layer's denoiser."""
        denoiser = self.layers[0].denoiser
        assert isinstance(denoiser, Denoiser)
        return denoiser

    def stack(self, layers: Iterable[nn.Module]) -> None:
        """Add layers, on the operator's device."""
        self.layers.extend(layers)
        if self.operator is not None:
            self.layers.to(self.operator.device)

    def start(self, measurement: Measurement, message: Message | None = None) -> Any:
        """The state before the first layer."""
        raise NotImplementedError

    def matrix_weights(self) -> Iterator[Tensor]:
        """The weights that, once trained, suit the network's own matrix and no other."""
        for name, weight in self.layers.named_parameters():
            if ".gains." in name or ".matrices." in name:
                yield weight

    def forward(
        self,
        y: TensorLike,
        operator: Any = None,
        noise_variance: TensorLike | None = None,
        *,
        start: Message | None = None,
    ) -> Tensor:
        """Estimate x, shaped (*batch, N), from y, shaped (*batch, M), in y's precision.

        ``operator`` and ``noise_variance`` (a number, or one per signal) replace the network's own
        for this call. ``start`` is a message for the first denoiser, in place of the usual start.
        """
        uses_own_settings = operator is None and noise_variance is None and start is None
        estimates = []
        for piece in self._cache_sized_pieces(y) if uses_own_settings else [y]:
            for state in self.states(self.measure(piece, operator, noise_variance), start):
                estimate = state.estimate
            estimates.append(estimate)
        if len(estimates) > 1:
            estimate = torch.cat(estimates)
        if isinstance(y, Tensor) and y.dtype in (torch.float16, torch.bfloat16):
            return estimate if estimate.is_complex() else estimate.to(y.dtype)
        return estimate

    def _cache_sized_pieces(self, y: TensorLike) -> Sequence[TensorLike]:
        """On a CPU, a batch of many vectors runs faster in pieces whose temporaries stay cached."""
        own = self.operator_for(None)
        if not (isinstance(y, Tensor) and is_at_hand(y)) or own.batch_shape:
            return [y]
        if y.shape[1:] != own.output_shape:
            return [y]
        count = len(y) // max(_PIECE_SIGNALS, _PIECE_ENTRIES // own.columns)
        return y.tensor_split(count) if count > 1 else [y]

    def estimates(
        self, y: TensorLike, operator: Any = None, noise_variance: TensorLike | None = None
    ) -> Iterator[Tensor]:
        """Each layer's estimate in turn. A layer runs only when its estimate is asked for."""
        for state in self.states(self.measure(y, operator, noise_variance)):
            yield state.estimate

    def trace(
        self,
        y: TensorLike,
        operator: Any = None,
        noise_variance: TensorLike | None = None,
        *,
        start: Message | None = None,
    ) -> Trace:
        """Run as a call does, and keep every layer's estimate, message, variance and flags."""
        measurement = self.measure(y, operator, noise_variance)
        with _full_precision(measurement.y):
            return record(self.layers, self.states(measurement, start), measurement)

    def states(self, measurement: Measurement, start: Message | None = None) -> Iterator[Any]:
        """Each layer's state in turn."""
        with _full_precision(measurement.y):
            state = self.start(measurement, start)
        for layer in self.layers:
            with _full_precision(measurement.y):
                if self.activation_checkpointing and torch.is_grad_enabled():
                    state = torch.utils.checkpoint.checkpoint(
                        layer, state, measurement, use_reentrant=False
                    )
                else:
                    state = layer(state, measurement)
            yield state

    def measure(
        self, y: TensorLike, operator: Any = None, noise_variance: TensorLike | None = None
    ) -> Measurement:
        """Check one call's arguments and do the work that its layers share."""
        operator = self.operator_for(operator)
        if not isinstance(y, Tensor):
            y = as_tensor(y, "y").to(next(self.parameters(), torch.empty(0)).device)
        y = operator.check_measurements(y)
        y = to_precision(y, y)
        if operator.is_complex or self.is_complex:
            y = to_complex(y)
        with _full_precision(y):
            energy = operator.sum_measurements(abs2(y))
            noise = self.noise_per_signal(noise_variance, energy)
            # With y = 0 nothing sets a scale, and any will do.
            energy = torch.where(energy > 0, energy, torch.where(noise > 0, noise, 1.0))
            noise = noise.clamp_min(energy * (resolution(energy.dtype) / operator.rows))
            power = operator.per_signal(energy / operator.energy(y))
            return Measurement(operator, y, operator.prepare(y) if self.solves else y, noise, power)

    def operator_for(self, given: Any) -> Operator:
        """The operator that a call uses: the given one, or else the network's own."""
        own = self.operator
        if given is None or given is own:
            if own is None:
                raise InputError("This network has no matrix of its own: call net(y, operator).")
            return own
        operator = as_operator(given, self.solves)
        if own is None:
            return operator
        is_fitted = any(weight.any() for weight in self.matrix_weights())
        # The network's own form of a matrix, such as a balanced one, is more than its array says.
        is_richer = operator is not given and type(operator) is not type(own)
        if (is_fitted or is_richer) and _same_map(own, operator):
            return own
        if is_fitted:
            raise InputError(
                "This network's weights were fitted to its own matrix, and this is another matrix "
                "(or one that needs a gradient). Train a network for it, or one with A=None, which "
                "serves any matrix."
            )
        return operator

    def for_operator(self, operator: Any, noise_variance: float | None = None) -> Self:
        """A copy that has this operator, and this noise variance if given, as its own."""
        operator = self.operator_for(operator)
        fixed = copy.deepcopy(self, {id(self.operator): self.operator})
        fixed.operator = operator
        if noise_variance is not None:
            fixed.noise_variance = check_number("noise_variance", noise_variance, low=0)
        return fixed.to(operator.device)

    def noise_per_signal(self, given: TensorLike | None, energy: Tensor) -> Tensor:
        """The given noise variance, or the network's own, shaped as ``energy``: (*batch, 1)."""
        value = self.noise_variance if given is None else given
        if value is None and self.solves:
            raise InputError(
                "noise_variance is needed: give it to the network or to this call, 0 for no noise."
            )
        if value is None or isinstance(value, int | float):
            return torch.full_like(energy, check_number("noise_variance", value or 0.0, low=0))
        noise = as_tensor(value, "noise_variance")
        # Reading a value on a GPU would stall it; there a negative variance counts as zero.
        if noise.is_complex() or (
            is_at_hand(noise) and not (noise.isfinite() & (noise >= 0)).all()
        ):
            raise InputError("noise_variance must be real, finite and at least 0.")
        batch = energy.shape[:-1]
        while noise.ndim > len(batch) and noise.shape[-1] == 1:
            noise = noise.squeeze(-1)
        try:
            noise = noise.expand(batch)
        except RuntimeError:
            raise InputError(
                f"noise_variance has shape {tuple(noise.shape)}, but it must be one number or one "
                f"per signal: {tuple(batch)}."
            ) from None
        return noise.unsqueeze(-1).to(energy.device, real_dtype(energy))


def zero_signals(measurement: Measurement) -> Tensor:
    """Zeros in the shape and dtype of this call's estimates, as a read-only view."""
    operator, y = measurement.operator, measurement.y
    batch = y.shape[: -len(operator.output_shape)]
    zeros = (y.real if operator.real_signals else y).new_zeros(operator.input_shape)
    return zeros.expand(*batch, *operator.input_shape)


def _full_precision(y: Tensor) -> contextlib.AbstractContextManager[Any]:
    # The Onsager step subtracts nearly equal numbers, which 16 bits cannot tell apart.
    if not y.is_meta and torch.is_autocast_enabled(y.device.type):
        return torch.autocast(y.device.type, enabled=False)
    return contextlib.nullcontext()


def _same_map(own: Operator, other: Operator) -> bool:
    shapes = [(o.batch_shape, o.input_shape, o.output_shape) for o in (own, other)]
    if shapes[0] != shapes[1]:
        return False
    probe = torch.randn(own.input_shape, generator=torch.Generator().manual_seed(0))
    with torch.enable_grad():
        mine, theirs = (o(probe.to(o.device)).cpu() for o in (own, other))
    return not theirs.requires_grad and bool((mine - theirs).norm() <= 1e-4 * mine.norm())
