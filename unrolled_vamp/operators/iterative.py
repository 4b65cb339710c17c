"""The LMMSE solve of an operator that offers only its products."""

import math
import warnings

import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_count, check_positive
from unrolled_vamp.core.entries import Map
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Correction, Groups, Message
from unrolled_vamp.core.tensors import abs2, is_concrete, real_dtype
from unrolled_vamp.operators.base import Operator, Problem, variance_from_residual
from unrolled_vamp.operators.conjugate_gradients import may_be_any, ridge_regression
from unrolled_vamp.operators.lanczos import Quadrature, lanczos, sign_probes
from unrolled_vamp.operators.random.ensembles import Spectrum
from unrolled_vamp.operators.short_solve import short_solve
from unrolled_vamp.operators.workspace import Workspace, with_workspace

_TYPICAL_GROUP = 1024  # The number of probes assumes that a variance group has this many entries.
# A solve's accuracy is counted in posterior deviations. An Onsager correction amplifies the error
# of a solve, so a solve whose divergence is wanted must be more accurate than a plain step.
# Either also ends once its gradient has fallen by the factor _TOLERANCE.
_STEP_ACCURACY, _SOLVE_ACCURACY, _TOLERANCE = 0.05, 0.01, 1e-6


def confine(operator: Operator, x: Tensor) -> Tensor:
    """x, with 0 outside the operator's ``support``, if it has one."""
    support = getattr(operator, "support", None)
    return x if support is None else torch.where(support, x, 0)


def feasible(operator: Operator, x: Tensor) -> Tensor:
    """The nearest signal to x that the operator allows, by its ``support`` and its sign."""
    return confine(operator, x.relu() if operator.nonnegative and not x.is_complex() else x)


class IterativeOperator(Operator):
    """An operator whose LMMSE solve runs conjugate gradients on its two products.

    The divergence comes from the singular values, which Lanczos quadrature finds once. They do not
    give it if each of the ``groups`` has a variance of its own, or if the operator is trained. Each
    solve then also solves for fixed ±1 probes, which gives Hutchinson's estimate of the trace.

    A solve ends after ``iterations``, or once its steps are small beside the error that the layer
    leaves anyway. Under an ill-conditioned operator, a network of over 15 layers starts with solves
    of six steps. With a ``tolerance``, every solve goes on until its gradient has fallen that much.

    Subclasses define both products and then call :meth:`calibrate`. Every sum over measurements
    goes through :meth:`sum_measurements`, and every random vector is a signal.

    >>> class RunningSums(IterativeOperator):
    ...     def __init__(self, length):
    ...         super().__init__((length,), (length,), iterations=50, tolerance=1e-6)
    ...         self.calibrate()
    ...     def product(self, x):
    ...         return x.cumsum(-1)
    ...     def adjoint_product(self, y):
    ...         return y.flip(-1).cumsum(-1).flip(-1)
    >>> sums, start = RunningSums(3), Message(torch.zeros(3), torch.ones(1))
    >>> sums.step(start, sums.prepare(torch.tensor([1.0, 3, 6])), torch.tensor([1e-8])).round()
    tensor([1., 2., 3.])
    """

    probes: Tensor
    support: Tensor | None
    """True where x may be other than 0, if that is known. Elsewhere a solve gives exactly 0."""

    def __init__(
        self,
        input_shape: tuple[int, ...],
        output_shape: tuple[int, ...],
        iterations: int,
        tolerance: float | None,
        groups: Groups | None = None,
        support: Tensor | None = None,
        probes: Tensor | None = None,
    ) -> None:
        super().__init__(input_shape, output_shape)
        self.iterations = check_count("iterations", iterations, high=10**6)
        self.tolerance = None if tolerance is None else check_positive("tolerance", tolerance, 0.1)
        self.register_buffer("support", support, persistent=False)
        self.groups = groups or self.groups
        self.is_grouped = not self.groups.is_whole
        size = min(self.columns, _TYPICAL_GROUP) if self.is_grouped else self.columns
        probes = sign_probes(input_shape, size) if probes is None else probes.clone()
        self.register_buffer("probes", probes)
        self._quadratures: dict[torch.dtype, Quadrature] = {}

    def _probes(self, batch: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        probes = self.probes.to(dtype).reshape(-1, *(1,) * len(batch), *self.input_shape)
        return probes.expand(-1, *batch, *self.input_shape)

    @torch.no_grad()
    def calibrate(self) -> None:
        """Estimate ‖A‖_F² from the probes."""
        responses = self.product(self._probes(self.batch_shape, torch.float32))
        self._energy = self.sum_measurements(abs2(responses)).mean(0).double()
        if not (self._energy > 0).all():
            raise InputError("The operator gives only zeros, so y says nothing about x.")

    def energy(self, like: Tensor) -> Tensor:
        return self._energy.to(like.device, real_dtype(like))

    @property
    def has_one_spectrum(self) -> bool:
        """Whether one :meth:`quadrature` gives every layer's divergence."""
        return not (self.is_grouped or self.has_gradient)

    def quadrature(self, dtype: torch.dtype = torch.float32) -> Quadrature:
        """The singular values as nodes with weights. They are found once, unless A is trained."""
        if dtype not in self._quadratures or self.has_gradient:
            self._quadratures[dtype] = lanczos(self, self.iterations, self.tolerance, dtype)
        return self._quadratures[dtype]

    def singular_spectrum(self) -> Spectrum:
        return self.quadrature().spectrum(self)

    def error_variance(self, message: Message, problem: Problem) -> Tensor:
        """With groups, each one's variance comes from its energy in Aᴴ(y − A r).

        The probes show how much of that energy a unit of error, and a unit of noise, would give.
        """
        if not self.is_grouped:
            return super().error_variance(message, problem)
        mean = self.groups.mean
        probes = self._probes(self.batch_shape, message.value.dtype)
        echoes = self.adjoint_product(self.product(probes))
        per_error = mean(abs2(echoes).mean(0))
        per_noise = mean((probes * echoes).real.mean(0))
        shown = mean(abs2(self.adjoint_product(problem.y - self.product(message.value))))
        noise = per_noise * self.per_signal(problem.noise_variance)
        return variance_from_residual(shown, noise, per_error)

    def prepare(self, y: Tensor) -> Workspace:
        return Workspace(y)

    def observe(self, prepared: Workspace, y: Tensor) -> Workspace:
        return prepared._replace(y=y)

    def fit_noise(self, message: Message, problem: Problem, unreachable: Tensor | None) -> Problem:
        """As for any operator, but the layer's solve then reuses this one.

        The LMMSE filter has the least error, so a small change of σ² changes the error of r₁ only
        to second order.
        """
        linear = self.solve(message, problem.prepared, problem.noise_variance)
        problem = self.noise_after(linear, message, problem)
        return with_workspace(problem, extrinsic_step=linear.step / linear.complement)

    def solve(self, message: Message, prepared: Workspace, noise_variance: Tensor) -> Correction:
        short, ridge = None, self._ridge(message, prepared.y, noise_variance)
        if (quadrature := self._quadrature_for(message, prepared)) is None:
            complement = self._probed_complement(message, prepared, noise_variance)
            divergence = 1 - complement
        else:
            divergence, complement = map(self.per_signal, quadrature.shares(ridge))
            if not prepared.layers_left:  # Later layers make up for an earlier one's shortfall.
                self._warn_if(ridge < quadrature.least_ridge.to(ridge))
            if self.support is not None:  # Outside it, x is known exactly.
                known = 1 - self.groups.mean(self.support.to(ridge.dtype))
                divergence, complement = (divergence - known).clamp_min(1e-6), complement + known
            elif not self.tolerance:
                short = short_solve(self, quadrature, message, prepared, ridge)
        if prepared.extrinsic_step is not None:
            return Correction(prepared.extrinsic_step * complement, divergence, complement)
        if short is not None and not may_be_any(~short.is_taken):
            return short.linear
        step = self._step(message, prepared, noise_variance, _SOLVE_ACCURACY)
        full = Correction(step, divergence, complement)
        return full if short is None else short.or_else(full)

    def step(self, message: Message, prepared: Workspace, noise_variance: Tensor) -> Tensor:
        return self._step(message, prepared, noise_variance, _STEP_ACCURACY)

    def preconditioner(self, ridge: Tensor) -> Map | None:
        """A map near to a multiple of (AᴴA + ridge)⁻¹, or None. ``ridge`` is (*batch, 1)."""
        return None

    def _quadrature_for(self, message: Message, prepared: Workspace) -> Quadrature | None:
        """The spectrum, if it gives this solve's divergence and is worth finding."""
        variance = message.variance
        if not self.has_one_spectrum or math.prod(variance.shape[-len(self.input_shape) :]) > 1:
            return None
        # Lanczos does not pay for one solve outside a layer, or for a few steps under a budget.
        if prepared.solutions is None or prepared.budget:
            return None
        # Single precision is ample, unless a tolerance asks for more.
        dtype = variance.dtype if self.tolerance else torch.float32
        can_find = dtype in self._quadratures or is_concrete(prepared.y)  # Lanczos reads values.
        return self.quadrature(dtype) if can_find else None

    def _probed_complement(self, message: Message, prepared: Workspace, noise: Tensor) -> Tensor:
        y = prepared.y
        dtype = real_dtype(y) if self.real_signals else y.dtype
        probes = self._probes(y.shape[: -len(self.output_shape)], dtype)
        # 1 − α is the mean diagonal of the map from x to its estimate. Scaling the probes by each
        # entry's deviation makes that map symmetric, which lowers the variance of the estimate.
        scale = message.variance.sqrt()
        echo = self.product(scale * probes)
        seen = self._fit("probes", echo, message, prepared, noise, _SOLVE_ACCURACY)
        if self.support is not None:
            seen = torch.where(self.support, seen, scale * probes)
        return self.groups.mean((probes * seen).real.mean(0) / scale).clamp(1e-4, 1 - 1e-6)

    def _ridge(self, message: Message, y: Tensor, noise: Tensor) -> Tensor:
        """σ²/t at the mean t, shaped (*batch, 1). For a real x, each part of y has half of σ²."""
        halved = self.real_signals and y.is_complex()
        return noise / self.signal_mean(message.variance) / (2 if halved else 1)

    def _step(
        self, message: Message, workspace: Workspace, noise: Tensor, accuracy: float
    ) -> Tensor:
        residual = workspace.y - self.product(message.value)
        step = self._fit("step", residual, message, workspace, noise, accuracy)
        return step if self.support is None else torch.where(self.support, step, -message.value)

    def _fit(
        self,
        name: str,
        target: Tensor,
        message: Message,
        workspace: Workspace,
        noise: Tensor,
        accuracy: float,
    ) -> Tensor:
        """The z that minimizes ‖target − A z‖²/σ² + Σ |zₙ|²/tₙ.

        ``name`` is the field of :class:`WarmStart` from which it starts, and which it updates.
        """
        scale = (message.variance / self.per_signal(self.signal_mean(message.variance))).sqrt()
        ridge = self._ridge(message, target, noise)
        budget = None if self.tolerance else workspace.budget
        # A solve that starts at its answer takes no steps, and so would have no gradient.
        cold = (target.requires_grad or ridge.requires_grad) and not budget
        previous = None if cold or workspace.solutions is None else workspace.solutions.get(name)
        solution, fell_short = ridge_regression(
            lambda z: self.product(scale * z),
            lambda misfit: scale * self.adjoint_product(misfit),
            target,
            ridge.expand(*target.shape[: -len(self.output_shape)], 1),
            min(self.iterations, budget or self.iterations),
            self.tolerance or _TOLERANCE,
            None if previous is None else scale * previous,
            0.0 if self.tolerance else accuracy,
            self.preconditioner(ridge),
            self.sum_measurements,
        )
        if workspace.solutions is not None:
            workspace.solutions[name] = (solution / scale).detach()
        if not budget:
            self._warn_if(fell_short)
        return scale * solution

    def _warn_if(self, fell_short: Tensor) -> None:
        if is_concrete(fell_short) and fell_short.any():
            warnings.warn(
                f"Conjugate gradients did not converge in {self.iterations} iterations. Give the "
                "operator more iterations, or the network a larger noise variance.",
                stacklevel=3,
            )
