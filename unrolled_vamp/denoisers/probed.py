"""Denoisers whose divergence is estimated by a finite difference, such as a user's module."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from unrolled_vamp.core.checks import check_positive
from unrolled_vamp.core.denoiser import Denoiser
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Estimate, Message
from unrolled_vamp.core.registry import register
from unrolled_vamp.core.tensors import abs2, full_precision, is_double

# The probe repeats after this many entries. It is a prime, so that a picture's rows all differ.
_PROBE_LENGTH = 16411


class ProbedDenoiser(Denoiser, ABC):
    """A denoiser g with the Monte Carlo divergence α = ⟨p · (g(r + h p) − g(r)) / h⟩.

    The probe p is a fixed vector of random signs. The step h is ``step`` times the noise's standard
    deviation; by default ``step`` is 1e-6 in float64 and 0.02 otherwise. Unlike autograd, a finite
    difference works for any g, in inference mode and in exported programs. Subclasses define
    :meth:`denoise`.
    """

    tied = True

    def __init__(self, step: float | None = None) -> None:
        super().__init__()
        self.step = None if step is None else check_positive("step", step)
        bits = torch.randint(2, (2, _PROBE_LENGTH), generator=torch.Generator().manual_seed(0))
        self.signs = nn.Buffer((2 * bits - 1).to(torch.int8))

    @abstractmethod
    def denoise(self, message: Message) -> Tensor:
        """g(r, t), shaped as r."""

    def probe(self, message: Message) -> Tensor:
        """The probe for one signal of this message: entries of modulus 1, in its dtype."""
        shape = message.value.shape[-message.groups.axes :]
        index = torch.arange(math.prod(shape), device=self.signs.device) % _PROBE_LENGTH
        real, imaginary = self.signs[:, index].to(message.variance.dtype).reshape(2, *shape)
        return torch.complex(real, imaginary) / math.sqrt(2) if message.value.is_complex() else real

    def forward(self, message: Message) -> Estimate:
        r, variance, groups = message
        probe = self.probe(message)
        step = (self.step or (1e-6 if is_double(r) else 0.02)) * variance.sqrt()
        # The step must be larger than the rounding error of r, or r + h p would equal r.
        rounding = 4 * torch.finfo(variance.dtype).eps * groups.mean(abs2(r)).sqrt()
        step = torch.maximum(step, rounding).detach()
        with full_precision(r):  # In 16 bits, the difference would be mostly rounding error.
            value = self.denoise(message)
            change = self.denoise(Message(r + step * probe, variance, groups)) - value
        return Estimate(value, groups.mean((probe.conj() * change).real / step))


@register
class ModuleDenoiser(ProbedDenoiser):
    """Any module or function as a denoiser. A network wraps a plain one in this automatically.

    It is called as ``module(r)``, or as ``module(r, variance)`` if it needs two arguments, with r
    shaped (B, N) and the variance (B, 1). It runs in evaluation mode, since dropout and batch
    statistics would spoil the divergence. Pass ``separable=True`` if it acts entry by entry.

    >>> message = Message(torch.tensor([-1.0, 2.0, 3.0, 4.0]), torch.tensor([1.0]))
    >>> ModuleDenoiser(nn.ReLU())(message).divergence
    tensor([0.7500])
    """

    takes_entry_variances = False  # The module is promised one variance for each signal.

    def __init__(
        self, module: Callable[..., Tensor], separable: bool = False, step: float | None = None
    ) -> None:
        super().__init__(step)
        if not callable(module) or isinstance(module, type):
            raise InputError(f"The denoiser must be a prior, module or function, not {module!r}.")
        self.module = module
        self.separable = separable
        self.takes_variance = _takes_variance(module)
        self.train(False)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def denoise(self, message: Message) -> Tensor:
        r, variance, groups = message
        if r.numel() == 0:  # Many modules fail on an empty batch.
            return r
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
            output = self.module(*(tensor.clone() for tensor in inputs))
        if not isinstance(output, Tensor) or output.shape != inputs[0].shape:
            got = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise InputError(
                f"The denoiser must return a tensor shaped as its input, "
                f"{tuple(inputs[0].shape)}, but it returned {got}."
            )
        return output.reshape(r.shape).to(r.dtype)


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
