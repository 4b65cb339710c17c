"""Denoisers whose divergence is estimated by a finite difference, such as a user's module."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from unrolled_vamp.core.checks import check_positive
from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Estimate, Message, Posterior
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import abs2, full_precision, is_double
from unrolled_vamp.denoisers.fixed_level import Outputs, rescaled

# The probe repeats after this many entries. It is a prime, so that a picture's rows all differ.
_PROBE_LENGTH = 16411


class ProbedDenoiser(Denoiser, ABC):
    """A denoiser g with the Monte Carlo divergence α = ⟨p · (g(r + h p) − g(r)) / h⟩.

    The probe p is a fixed vector of random signs. The step h is ``step`` times the noise's standard
    deviation; by default ``step`` is 1e-6 in float64 and 0.02 otherwise. Unlike autograd, a finite
    difference works for any g, in inference mode and in exported programs. Subclasses define
    :meth:`denoise`. One that knows each entry's posterior variance v also defines
    :meth:`mean_and_variance`. It then has α = ⟨v/t⟩, and needs no probe.
    """

    tied = True
    for_pictures: bool = False
    """Whether it takes signals of two or more axes for pictures, in any orientation."""

    def __init__(self, step: float | None = None) -> None:
        super().__init__()
        self.step = None if step is None else check_positive("step", step)
        bits = torch.randint(2, (2, _PROBE_LENGTH), generator=torch.Generator().manual_seed(0))
        self.signs = nn.Buffer((2 * bits - 1).to(torch.int8))

    @abstractmethod
    def denoise(self, message: Message) -> Tensor:
        """g(r, t), shaped as r."""

    def mean_and_variance(self, message: Message) -> Outputs:
        """g(r, t), and each entry's posterior variance if the same pass gives it."""
        return self.denoise(message), None

    def posterior(self, message: Message) -> Posterior:
        mean, variance = self.mean_and_variance(message)
        return super().posterior(message) if variance is None else Posterior(mean, variance)

    def probe(self, message: Message) -> Tensor:
        """The probe for one signal of this message: entries of modulus 1, in its dtype."""
        shape = message.value.shape[-message.groups.axes :]
        index = torch.arange(math.prod(shape), device=self.signs.device) % _PROBE_LENGTH
        real, imaginary = self.signs[:, index].to(message.variance.dtype).reshape(2, *shape)
        return torch.complex(real, imaginary) / math.sqrt(2) if message.value.is_complex() else real

    def forward(self, message: Message) -> Estimate:
        r, variance, groups = message
        with full_precision(r):  # In 16 bits, the difference would be mostly rounding error.
            value, errors = self.mean_and_variance(message)
            if errors is not None:
                return Estimate(value, groups.mean(errors / variance))
            probe = self.probe(message)
            step = (self.step or (1e-6 if is_double(r) else 0.02)) * variance.sqrt()
            # The step must be larger than the rounding error of r, or r + h p would equal r.
            rounding = 4 * torch.finfo(variance.dtype).eps * groups.mean(abs2(r)).sqrt()
            step = torch.maximum(step, rounding).detach()
            change = self.denoise(Message(r + step * probe, variance, groups)) - value
        return Estimate(value, groups.mean((probe.conj() * change).real / step))


@register
class ModuleDenoiser(ProbedDenoiser):
    """Any module or function as a denoiser. A network wraps a plain one in this automatically.

    It is called as ``module(r)``, or as ``module(r, variance)`` if it needs two arguments, with r
    shaped (B, *signal) and one variance for each signal. A module that refuses this shape, as a
    convolution does, gets (B, 1, *signal). It returns the estimate, or the pair of the estimate and
    each entry's posterior variance. It runs in evaluation mode, since dropout and batch statistics
    would spoil the divergence.

    Args:
        separable: whether it acts entry by entry.
        step: the length of the probe, in deviations of the noise.
        deviation: σ₀, for a module of real signals that was trained at this one noise level. It
            then serves any other, as g(r, t) = module(k r)/k with k = σ₀/√t. Pictures may have any
            units, but the module's must lie in [0, 1], or in [0, 255] if σ₀ is 1 or more.
        for_pictures: whether signals of two or more axes are pictures, which it may be shown
            mirrored and turned.

    >>> message = Message(torch.tensor([-1.0, 2.0, 3.0, 4.0]), torch.tensor([1.0]))
    >>> ModuleDenoiser(nn.ReLU())(message).divergence
    tensor([0.7500])
    """

    takes_entry_variances = False  # The module is promised one variance for each signal.
    is_posterior_mean = True  # A module that is trained for a small squared error comes close.

    def __init__(
        self,
        module: Callable[..., Any],
        separable: bool = False,
        step: float | None = None,
        *,
        deviation: float | None = None,
        for_pictures: bool = True,
    ) -> None:
        super().__init__(step)
        if not callable(module) or isinstance(module, type):
            raise InputError(f"The denoiser must be a prior, module or function, not {module!r}.")
        self.module = module
        self.separable, self.for_pictures = separable, for_pictures and not separable
        self.deviation = None if deviation is None else check_positive("deviation", deviation)
        self.takes_variance = _takes_variance(module)
        self.train(False)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def denoise(self, message: Message) -> Tensor:
        return self.mean_and_variance(message)[0]

    def mean_and_variance(self, message: Message) -> Outputs:
        if message.value.numel() == 0:  # Many modules fail on an empty batch.
            return message.value, message.value.real
        if self.deviation is None:
            return self._outputs(message)
        is_picture = message.groups.axes > 1 and self.for_pictures
        return rescaled(self._outputs, message, self.deviation, is_picture)

    def _outputs(self, message: Message) -> Outputs:
        """What the module makes of this message as it is, in the message's shape and precision."""
        r, variance, groups = message
        signal, batch = r.shape[-groups.axes :], r.shape[: -groups.axes]
        inputs = [r.reshape(-1, *signal)]
        if self.takes_variance:
            per_signal = variance.shape[-groups.axes :]
            inputs.append(variance.expand(*batch, *per_signal).reshape(-1, *per_signal))
        weights = list(self.module.parameters()) if isinstance(self.module, nn.Module) else []
        if weights and is_double(weights[0]) != is_double(r):
            raise InputError(
                f"The denoiser's weights are {weights[0].dtype}, but y is {r.dtype}. "
                "Convert y, or call .float() or .double() on the network."
            )
        # The copy keeps an in-place module, such as ReLU(inplace=True), from changing r.
        with full_precision(r):
            try:
                output = self.module(*(tensor.clone() for tensor in inputs))
            except (RuntimeError, ValueError):  # These are torch's errors for a missing axis.
                inputs = [tensor.unsqueeze(1) for tensor in inputs]
                output = self.module(*(tensor.clone() for tensor in inputs))
        outputs = output if isinstance(output, tuple | list) and len(output) == 2 else [output]
        shapes = [tuple(o.shape) if isinstance(o, Tensor) else type(o).__name__ for o in outputs]
        if set(shapes) != {tuple(inputs[0].shape)}:
            raise InputError(
                f"The denoiser must return a tensor shaped as its input, {tuple(inputs[0].shape)}, "
                f"or two of them: a mean and a variance. It returned {', '.join(map(str, shapes))}."
            )
        errors = outputs[1].reshape(r.shape).to(variance.dtype) if len(outputs) == 2 else None
        return outputs[0].reshape(r.shape).to(r.dtype), errors


def _takes_variance(module: Callable[..., Tensor]) -> bool:
    """Whether the module has a second argument that is required, or is named "variance"."""
    function = module.forward if isinstance(module, nn.Module) else module
    if inspect.isbuiltin(function):
        return False
    positional = [
        parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    return len(positional) > 1 and (
        positional[1].default is inspect.Parameter.empty or positional[1].name == "variance"
    )


def as_denoiser(denoiser: Denoiser | Callable[..., Tensor]) -> Denoiser:
    """The denoiser itself, or a :class:`ModuleDenoiser` around any other module or function."""
    return denoiser if isinstance(denoiser, Denoiser) else ModuleDenoiser(denoiser)
