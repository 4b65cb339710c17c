"""The interface of a measurement operator, and the problem that a network's layers solve."""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unrolled_vamp.core.entries import Map
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Correction, Groups, Message, Weighted
from unrolled_vamp.core.shapes import check_operand
from unrolled_vamp.core.tensors import TensorLike, abs2, full_precision, to_complex
from unrolled_vamp.operators.lanczos import lanczos
from unrolled_vamp.operators.random.ensembles import Spectrum

# The fit of σ² weighs its previous value as this share of the M measurements. That keeps it steady
# where the residual has few degrees of freedom, or where their number is only estimated.
_NOISE_INERTIA = 0.05


class Operator(nn.Module):
    """A linear map A from signals of ``input_shape`` to measurements of ``output_shape``.

    ``operator(x)`` and ``operator.adjoint(y)`` take arrays with any leading batch axes. Subclasses
    define :meth:`product`, :meth:`adjoint_product`, :meth:`energy` and :meth:`solve`.

    ``columns`` is N, the number of entries of one signal. ``rows`` is M, the number of its
    measurements. An operator that masks part of y sets ``rows`` to the number that it keeps, and
    defines :meth:`measured`.
    """

    is_complex: bool = False
    """Whether its signals are complex even when y is real."""
    real_signals: bool = False
    """Whether its signals are real even when y is complex."""
    isotropic: bool = False
    """Whether its right singular vectors act as uniformly random ones, as state evolution needs."""
    has_orthonormal_rows: bool = False
    """Whether A Aᴴ is the identity on the measured entries of y."""
    samples_spectrum: bool = False
    """Whether y is the Fourier transform of x at the :meth:`measured` entries, with DC first."""
    is_stand_in: bool = False
    """Whether it is state evolution's model of a large random matrix. Probing would alter it."""
    broadcasts: bool = False
    """Whether :meth:`solve` accepts a single r for a whole batch of y."""
    nonnegative = False
    """Whether its signals are never negative. The splitting rule then keeps its estimates so."""
    has_sensors = True
    """Whether each entry of y comes from the same sensor in all signals of a batch."""
    model_error = 0.0
    """By what share of nearby measurements a real instrument may differ without being at fault."""
    _squares: "Operator | None"
    is_thin = False
    """Whether it is the :meth:`squared` of a matrix with only a few non-zeros in a column."""
    batch_shape: tuple[int, ...] = ()
    """The leading axes, if it is a different map for each sample."""

    def __init__(self, input_shape: tuple[int, ...], output_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.input_shape = input_shape
        self.output_shape = output_shape
        self.groups = Groups(len(input_shape))
        self.rows, self.columns = math.prod(output_shape), math.prod(input_shape)

    @property
    def equations(self) -> int:
        """M, or 2 M if x is real and y is complex, since each part of y is then one equation."""
        return self.rows * (2 if self.real_signals and self.is_complex else 1)

    @property
    def rank(self) -> int:
        """An upper bound on the number of non-zero singular values."""
        return min(self.equations, self.columns)

    @property
    def has_gradient(self) -> bool:
        """Whether its entries require a gradient, and so may change between calls."""
        return False

    @property
    def unweighted(self) -> "Operator":
        """The A of a ``Diagonal(gains) @ A`` that keeps its factors, and otherwise itself."""
        return self

    @property
    def device(self) -> torch.device:
        """Where its tensors are."""
        tensor = next(itertools.chain(self.buffers(), self.parameters()), None)
        return torch.device("cpu") if tensor is None else tensor.device

    def __matmul__(self, inner: Any) -> "Operator":
        """``B @ A`` applies A and then B. The product keeps an exact solve where it has one."""
        # These modules import this one.
        from unrolled_vamp.operators.convert import as_operator
        from unrolled_vamp.operators.product import compose

        return compose(self, as_operator(inner))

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
        """Do the work on y that the solves of all layers share, such as Uᴴy."""
        return y

    def solve(self, message: Message, prepared: Any, noise_variance: Tensor) -> Correction:
        """The LMMSE step from r to (AᴴA/σ² + I/t)⁻¹ (Aᴴy/σ² + r/t), with its divergence.

        ``noise_variance`` is positive and shaped (*batch, 1).
        """
        raise NotImplementedError

    def step(self, message: Message, prepared: Any, noise_variance: Tensor) -> Tensor:
        """The step of :meth:`solve` alone. Override it where the divergence is costly."""
        return self.solve(message, prepared, noise_variance).step

    def observe(self, prepared: Any, y: Tensor) -> Any:
        """``prepare(y)`` for a new y, reusing the parts of ``prepared`` that depend only on A."""
        return self.prepare(y)

    def unreachable(self, problem: "Problem") -> Tensor | None:
        """The energy of y outside the range of A, if :meth:`fit_noise` needs it."""
        return None

    def fit_noise(
        self, message: Message, problem: "Problem", unreachable: Tensor | None
    ) -> "Problem":
        """The problem with σ² ← ‖y − A x₂‖² / (M − N (1 − α₂)), the fixed point of EM."""
        linear = self.solve(message, problem.prepared, problem.noise_variance)
        return self.noise_after(linear, message, problem)

    def noise_after(self, linear: Correction, message: Message, problem: "Problem") -> "Problem":
        """:meth:`fit_noise`, given the solve at the problem's σ²."""
        step, _, complement = linear
        misfit = self.sum_measurements(abs2(problem.y - self.product(message.value + step)))
        explained = self.signal_mean(complement) * self.columns_per_equation(misfit)
        spread = misfit / self.measurement_count(misfit) + _NOISE_INERTIA * problem.noise_variance
        return problem._replace(noise_variance=spread / ((1 - explained).relu() + _NOISE_INERTIA))

    def modes(self, like: Tensor) -> Tensor | None:
        """The singular values, or None if :meth:`solve` cannot take a σ² for each of them."""
        return None

    def singular_spectrum(self) -> Spectrum:
        """The distribution of the singular values: exact where they are known, else by Lanczos."""
        return lanczos(self).spectrum(self)

    def balanced(self) -> "Operator":
        """The same map, solved with a variance for each entry if its columns differ in length."""
        return self

    def entrywise(self, function: Map) -> "Operator | None":
        """The matrix of f(Aₘₙ), for an f with f(a b) = f(a) f(b). None if A stores no entries."""
        return None

    def squared(self) -> "Operator | None":
        """|A|², entry by entry, or None if it is unknown or even. A fixed A keeps it."""
        # That module imports this one.
        from unrolled_vamp.operators.squares import keep_squares, uneven_squares

        if self.has_gradient:
            return uneven_squares(self)
        if not hasattr(self, "_squares"):
            keep_squares(self)
            self.register_load_state_dict_post_hook(keep_squares)
        return self._squares

    def measured(self, like: Tensor) -> Tensor | None:
        """A mask that is 1 where y holds a measurement, or None if it does everywhere."""
        return None

    def measurement_count(self, like: Tensor) -> Tensor | int:
        """M, the number of measurements: ``rows``, or under weights one count for each signal."""
        return self.rows

    def columns_per_equation(self, like: Tensor) -> Tensor | float:
        """N/M, where M counts both parts of a complex y if x is real."""
        return self.columns / (self.measurement_count(like) * (self.equations // self.rows))

    def as_equations(self, y: Tensor) -> Tensor:
        """The measured entries of y, shaped (*batch, equations).

        If x is real and y is complex, the real parts come first and then the imaginary ones.
        """
        rows = y.flatten(-len(self.output_shape))
        if (mask := self.measured(y)) is not None:
            order = mask.expand(self.output_shape).flatten().to(y.device).argsort(stable=True)
            rows = rows.index_select(-1, order[-self.rows :])
        if self.equations == self.rows:
            return rows
        return torch.cat([to_complex(rows).real, to_complex(rows).imag], -1)

    def output_groups(self, like: Tensor) -> Groups:
        """The variance groups of A x: the measured entries of each signal form one."""
        mask, axes = self.measured(like), len(self.output_shape)
        return Groups(axes) if mask is None else Weighted(mask, axes)

    def error_variance(self, message: Message, problem: "Problem") -> Tensor:
        """The variance of r − x that the residual shows: (‖y − A r‖² − M σ²) / ‖A‖_F²."""
        y = problem.y
        residual = self.sum_measurements(abs2(y - self.product(message.value)))
        noise = self.measurement_count(y) * problem.noise_variance
        return self.per_signal(variance_from_residual(residual, noise, self.energy(y)))

    def forward(self, x: TensorLike) -> Tensor:
        """A x: (*batch, *input_shape) to (*batch, *output_shape)."""
        x = check_operand("x", x, self.input_shape, "columns")
        with full_precision(x):
            return self.product(x)

    def adjoint(self, y: TensorLike) -> Tensor:
        """Aᴴ y: (*batch, *output_shape) to (*batch, *input_shape)."""
        y = self.check_measurements(y)
        with full_precision(y):
            return self.adjoint_product(y)

    def check_measurements(self, y: TensorLike) -> Tensor:
        """y as a tensor, or an error that says how its shape disagrees with A's."""
        y = check_operand("y", y, self.output_shape, "rows")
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
        """The sum over each signal's measurements, shaped (*batch, 1)."""
        return field.flatten(-len(self.output_shape)).sum(-1, keepdim=True)

    def extra_repr(self) -> str:
        return f"{self.input_shape} -> {self.output_shape}"


def variance_from_residual(residual: Tensor, noise: Tensor, gain: Tensor) -> Tensor:
    """The t for which a residual's energy is ``gain`` · t + ``noise``.

    Near the noise level, the difference of the two energies is mostly chance and may be negative.
    So at least 5% of the residual is put down to t.
    """
    return torch.maximum(residual - noise, 0.05 * residual) / torch.where(gain > 0, gain, 1)


class Problem(NamedTuple):
    """One batch of measurements y = A x + w, with everything that the layers share.

    ``prepared`` is ``operator.prepare(y)``. ``noise_variance`` is (*batch, 1), and never below the
    rounding error of y. ``power`` = ‖y‖² / ‖A‖_F² estimates each signal's mean square, and the
    bounds on variances are relative to it. ``side`` is side information for the denoiser.
    """

    operator: Operator
    y: Tensor
    prepared: Any
    noise_variance: Tensor
    power: Tensor
    side: Any = None
    guards: tuple[Tensor, Tensor] | None = None
    """A cache of the default bounds on a variance at this ``power``."""
    noise_is_known: bool = True
    """If so, nothing changes ``noise_variance``. If not, it is a floor under the estimated σ²."""
    weights: Tensor | None = None
    """The call's weights w, shaped as its y. ``operator`` and ``y`` are then √w · A and √w · y,
    unless the layers' likelihood is :class:`WeightedNoise`, which applies the weights itself."""

    @property
    def output_power(self) -> Tensor:
        """The mean square of A x for signals of that power, shaped (*batch, 1)."""
        operator, power = self.operator, self.power
        return operator.signal_mean(power) * (
            operator.energy(power) / operator.measurement_count(power)
        )

    def zeros(self) -> Tensor:
        """Zeros in the shape and dtype of this call's estimates, as a read-only view."""
        operator, y = self.operator, self.y
        zeros = (y.real if operator.real_signals else y).new_zeros(operator.input_shape)
        return zeros.expand(*y.shape[: -len(operator.output_shape)], *operator.input_shape)
