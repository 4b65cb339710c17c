"""What a network asks of an operator, and one batch of measurements as its layers see it."""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unrolled_vamp.core.errors import InputError, OutsideTheory
from unrolled_vamp.core.messages import Correction, Groups, Message, Weighted
from unrolled_vamp.core.tensors import TensorLike, abs2, as_tensor, full_precision, to_complex
from unrolled_vamp.operators.random.ensembles import Spectrum

# Keeps the noise's fit steady where the residual's degrees of freedom are few, or only estimated.
_INERTIA = 0.05


class Operator(nn.Module):
    """A linear map A from signals of ``input_shape`` to measurements of ``output_shape``.

    ``operator(x)`` and ``operator.adjoint(y)`` take arrays with any leading batch axes. Subclasses
    define :meth:`product`, :meth:`adjoint_product`, :meth:`energy` and :meth:`solve`.
    """

    is_complex: bool = False
    """Whether its signals are complex even when y is real."""
    real_signals: bool = False
    """Whether its signals are real even when y is complex."""
    isotropic: bool = False
    """Whether its right singular vectors act as uniformly random ones, as state evolution needs."""
    is_stand_in: bool = False
    """Whether it is state evolution's stand-in for a large random matrix, not to be probed."""
    broadcasts: bool = False
    """Whether :meth:`solve` takes one r for a whole batch of y."""
    batch_shape: tuple[int, ...] = ()
    """The leading axes, if it is a different map for each sample."""

    def __init__(self, input_shape: tuple[int, ...], output_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.input_shape = input_shape
        self.output_shape = output_shape
        self.groups = Groups(len(input_shape))

    @property
    def rows(self) -> int:
        """M, the number of measurements of one signal."""
        return math.prod(self.output_shape)

    @property
    def equations(self) -> int:
        """M, or 2 M where each complex measurement tells of a real signal twice."""
        return self.rows * (2 if self.real_signals and self.is_complex else 1)

    @property
    def rank(self) -> int:
        """The number of modes that it measures, at most."""
        return min(self.equations, self.columns)

    @property
    def columns(self) -> int:
        """N, the number of entries of one signal."""
        return math.prod(self.input_shape)

    @property
    def has_gradient(self) -> bool:
        """Whether its entries may be learned."""
        return False

    @property
    def device(self) -> torch.device:
        """Where its tensors are."""
        tensor = next(itertools.chain(self.buffers(), self.parameters()), None)
        return torch.device("cpu") if tensor is None else tensor.device

    def product(self, x: Tensor) -> Tensor:
        """A x, for a tensor of the right shape, in its precision."""
        raise NotImplementedError

    def adjoint_product(self, y: Tensor) -> Tensor:
        """Aᴴ y, for a tensor of the right shape, in its precision."""
        raise NotImplementedError

    def energy(self, like: Tensor) -> Tensor:
        """‖A‖_F² in the precision of ``like``, shaped (*batch_shape, 1)."""
        raise NotImplementedError

    def prepare(self, y: Tensor) -> Any:
        """Do the part of :meth:`solve` that all layers share, once per call."""
        return y

    def solve(self, message: Message, prepared: Any, noise_variance: Tensor) -> Correction:
        """The step from r to (AᴴA/σ² + I/t)⁻¹ (Aᴴy/σ² + r/t), with that map's divergence.

        ``noise_variance`` is positive and shaped (*batch, 1).
        """
        raise NotImplementedError

    def step(self, message: Message, prepared: Any, noise_variance: Tensor) -> Tensor:
        """The step of :meth:`solve` alone. Override it where the divergence is costly."""
        return self.solve(message, prepared, noise_variance).step

    def observe(self, prepared: Any, y: Tensor) -> Any:
        """What :meth:`prepare` gives for other measurements, with no more work than that needs."""
        return self.prepare(y)

    def unreachable(self, problem: "Problem") -> Tensor | None:
        """The energy of y outside the range of A, if :meth:`fit_noise` needs it."""
        return None

    def fit_noise(
        self, message: Message, problem: "Problem", unreachable: Tensor | None
    ) -> "Problem":
        """The problem with σ² ← ‖y − A x₂‖² / (M − N (1 − α₂)), the fixed point of EM."""
        step, _, complement = self.solve(message, problem.prepared, problem.noise_variance)
        misfit = self.sum_measurements(abs2(problem.y - self.product(message.value + step)))
        explained = self.signal_mean(complement) * (self.columns / self.equations)
        spread = misfit / self.rows + _INERTIA * problem.noise_variance
        return problem._replace(noise_variance=spread / ((1 - explained).relu() + _INERTIA))

    def modes(self, like: Tensor) -> Tensor | None:
        """The singular values, if :meth:`solve` takes a noise variance for each."""
        return None

    def random_spectrum(self, rows_too: bool = False) -> Spectrum:
        """Its spectrum, if its right singular vectors (``rows_too``: its left ones) seem random."""
        raise OutsideTheory(
            f"State evolution needs singular values, which a {type(self).__name__} operator does "
            "not give. Pass an ensemble or a Spectrum as the matrix."
        )

    def check_unaligned(self, signals: Tensor) -> None:
        """Raise ``OutsideTheory`` if these signals favour some of its modes beyond chance."""

    def balanced(self) -> "Operator":
        """The same map, solved with a variance for each entry if its columns differ in length."""
        return self

    def measured(self, like: Tensor) -> Tensor | None:
        """1 at the entries of y that are measurements and 0 at the others, if there are others."""
        return None

    def as_equations(self, y: Tensor) -> Tensor:
        """The measurements in y, (*batch, equations). Of real x, each part is one of its own."""
        rows = y.flatten(-len(self.output_shape))
        if (mask := self.measured(y)) is not None:
            rows = rows.index_select(
                -1, mask.flatten().to(y.device).argsort(stable=True)[-self.rows :]
            )
        if self.equations == self.rows:
            return rows
        return torch.cat([to_complex(rows).real, to_complex(rows).imag], -1)

    def output_groups(self, like: Tensor) -> Groups:
        """The entries of A x that share a variance: all that are measured."""
        mask = self.measured(like)
        return Groups(len(self.output_shape)) if mask is None else Weighted(mask)

    def error_variance(self, message: Message, problem: "Problem") -> Tensor:
        """The variance of r − x that the residual shows: (‖y − A r‖² − M σ²) / ‖A‖_F²."""
        y = problem.y
        residual = self.sum_measurements(abs2(y - self.product(message.value)))
        # Near the noise level the difference is mostly chance, and may be negative.
        excess = torch.maximum(residual - self.rows * problem.noise_variance, 0.05 * residual)
        return self.per_signal(excess / self.energy(y))

    def forward(self, x: TensorLike) -> Tensor:
        """A x: (*batch, *input_shape) to (*batch, *output_shape)."""
        x = _check_shape("x", x, self.input_shape, "columns")
        with full_precision(x):
            return self.product(x)

    def adjoint(self, y: TensorLike) -> Tensor:
        """Aᴴ y: (*batch, *output_shape) to (*batch, *input_shape)."""
        y = self.check_measurements(y)
        with full_precision(y):
            return self.adjoint_product(y)

    def check_measurements(self, y: TensorLike) -> Tensor:
        """y as a tensor, or an error that says how its shape disagrees with A's."""
        y = _check_shape("y", y, self.output_shape, "rows")
        batch = tuple(y.shape[: -len(self.output_shape)])
        own = self.batch_shape
        if len(own) > len(batch) or any(
            size not in (1, wanted) for size, wanted in zip(own[::-1], batch[::-1], strict=False)
        ):
            raise InputError(f"The matrices have batch shape {own}, but y has batch shape {batch}.")
        mask = self.measured(y)
        return y if mask is None else torch.where(mask.to(y.device) > 0, y, 0)

    def per_signal(self, statistic: Tensor) -> Tensor:
        """Reshape (*batch, 1) so that it broadcasts against signals."""
        if len(self.input_shape) == 1:
            return statistic
        return statistic.reshape(*statistic.shape[:-1], *(1,) * len(self.input_shape))

    def per_measurement(self, statistic: Tensor) -> Tensor:
        """Reshape (*batch, 1) so that it broadcasts against measurements."""
        return statistic.reshape(*statistic.shape[:-1], *(1,) * len(self.output_shape))

    def signal_mean(self, field: Tensor) -> Tensor:
        """The mean over each whole signal, shaped (*batch, 1)."""
        return field.flatten(-len(self.input_shape)).mean(-1, keepdim=True)

    def sum_measurements(self, field: Tensor) -> Tensor:
        """Sum (*batch, *output_shape) to (*batch, 1)."""
        return field.flatten(-len(self.output_shape)).sum(-1, keepdim=True)

    def extra_repr(self) -> str:
        return f"{self.input_shape} -> {self.output_shape}"


def _check_shape(name: str, array: TensorLike, shape: tuple[int, ...], side: str) -> Tensor:
    tensor = as_tensor(array, name)
    if tuple(tensor.shape[-len(shape) :]) == shape:
        return tensor
    if len(shape) > 1 or tensor.ndim == 0:
        raise InputError(f"{name} has shape {tuple(tensor.shape)}, but it must end in {shape}.")
    transposed = tensor.ndim == 2 and len(tensor) == shape[0]
    raise InputError(
        f"{name} has {tensor.shape[-1]} entries per signal, but the matrix has {shape[0]} {side}."
        + (f" If each signal is a column, pass {name}.T." if transposed else "")
    )


class Problem(NamedTuple):
    """One call's y = A x + w, with what its layers share.

    ``noise_variance`` is (*batch, 1) and never below y's rounding error. ``power`` is each signal's
    mean square as y suggests it, ‖y‖² / ‖A‖_F²: guards are relative to it. ``side`` is what
    else is known of each signal, for the denoiser.
    """

    operator: Operator
    y: Tensor
    prepared: Any
    noise_variance: Tensor
    power: Tensor
    side: Any = None
    guards: tuple[Tensor, Tensor] | None = None
    """The default bounds on a variance at this ``power``, if they have been worked out."""
    noise_is_known: bool = True
    """If so, nothing changes ``noise_variance``. If not, it is a floor under the estimated σ²."""

    @property
    def output_power(self) -> Tensor:
        """The mean square of A x for signals of that power, shaped (*batch, 1)."""
        operator = self.operator
        return operator.signal_mean(self.power) * (operator.energy(self.power) / operator.rows)

    def zeros(self) -> Tensor:
        """Zeros in the shape and dtype of this call's estimates, as a read-only view."""
        operator, y = self.operator, self.y
        zeros = (y.real if operator.real_signals else y).new_zeros(operator.input_shape)
        return zeros.expand(*y.shape[: -len(operator.output_shape)], *operator.input_shape)
