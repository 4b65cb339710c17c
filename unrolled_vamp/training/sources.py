"""The built-in kinds of data: draws from a prior, example signals, and measured pairs."""

import math
import os
from abc import abstractmethod
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator, Field, NonNegativeFloat, PrivateAttr
from torch import Tensor, nn

from unrolled_vamp.core.checks import MAX_MATRIX_ENTRIES, check_finite
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import as_tensor, normal_like, to_complex, to_precision
from unrolled_vamp.io.arrays import read_signals
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.networks.base import Network
from unrolled_vamp.networks.weights import check_weights
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.training.data import Batch, Data
from unrolled_vamp.training.sections import Built, build
from unrolled_vamp.training.split import Split, split_examples
from unrolled_vamp.training.stages import stacks_of

_VALIDATION_ENTRIES = 2**22
"""By default, the validation signals hold at most this many numbers, which bounds their cost."""


def _array_or_file(value: Any) -> Path | Tensor:
    if isinstance(value, dict) and set(value) == {"file"}:
        value = value["file"]
    return Path(value) if isinstance(value, str | os.PathLike) else as_tensor(build(value)).detach()


Signals = Annotated[Path | Tensor, BeforeValidator(_array_or_file)]


def simulate(
    network: nn.Module,
    x: Tensor,
    variance: float,
    generator: torch.Generator,
    weights: Tensor | None = None,
) -> Batch:
    """Measure ``x`` with the network's own operator: y = A x + N(0, variance/weights).

    A module that has no ``operator`` gets the noisy signals y = x + N(0, variance).
    """
    operator = _operator_if_any(network)
    clean = x if operator is None else operator(x.to(operator.device))
    # A network that has a noise variance keeps it, since that may be a guess that it is to improve.
    told = variance if getattr(network, "noise_variance", None) is None else None
    noise = normal_like(clean, generator)
    if weights is not None:
        weights = check_weights(weights, clean)
        noise = noise * weights.rsqrt().where(weights > 0, 0)
    return Batch(x, clean + math.sqrt(variance) * noise, noise_variance=told, weights=weights)


def _own_operator(network: nn.Module) -> Operator:
    if not isinstance(operator := getattr(network, "operator", None), Operator):
        raise InputError("This data needs the network to have a matrix. Build it with one.")
    return operator


def _operator_if_any(module: nn.Module) -> Operator | None:
    """A module's ``operator``. A network must have one."""
    has_one = isinstance(module, Network) or isinstance(getattr(module, "operator", None), Operator)
    return _own_operator(module) if has_one else None


def _like(network: nn.Module) -> Tensor:
    """An empty tensor in the precision of the first parameter, or in float32 if there is none."""
    parameters = stacks_of(network)["layers"].parameters()
    return torch.empty(0, dtype=next(parameters, torch.empty(0)).dtype)


def _check_batch_size(count: int, shape: tuple[int, ...]) -> None:
    if count * math.prod(shape) > MAX_MATRIX_ENTRIES:
        raise InputError(
            f"A batch of {count:,} signals is over the limit of {MAX_MATRIX_ENTRIES:,} numbers. "
            "Lower batch_size or validation_size."
        )


def _validation_count(data: Data, shape: tuple[int, ...]) -> int:
    """The number of validation signals. By default it is lower for long ones, which vary less."""
    if "validation_size" in data.model_fields_set:
        return data.validation_size
    return min(data.validation_size, max(16, _VALIDATION_ENTRIES // math.prod(shape)))


class _Measured(Data):
    """Data that may be given as arrays or files, and whose measurements may have ``weights``.

    Those are one row, shaped as a y, or several. Each example gets one of them.
    """

    weights: Signals | None = None
    layout: Literal["rows", "columns"] | None = None
    _tables: dict[tuple[str, tuple[int, ...] | None], Tensor] = PrivateAttr(default_factory=dict)

    def _table(self, name: str, shape: tuple[int, ...] | None) -> Tensor:
        """The named field as (count, *shape), read and checked once. None keeps its own shape."""
        if (name, shape) not in self._tables:
            source = getattr(self, name)
            label = str(source) if isinstance(source, Path) else name
            if isinstance(source, Path):
                source = read_signals(source, math.prod(shape) if shape else None, self.layout)
                source = source.reshape(-1, *shape) if shape else source
            table = check_finite(label, source)
            if shape and table.shape[-len(shape) :] != shape:
                raise InputError(
                    f"{label} has shape {tuple(table.shape)}, but for this matrix it must end in "
                    f"{shape}. If each example is a column, transpose it."
                )
            self._tables[name, shape] = table.reshape(-1, *shape) if shape else table
        return self._tables[name, shape]

    def _drawn_weights(
        self, network: nn.Module, count: int, generator: torch.Generator
    ) -> Tensor | None:
        """Rows of the weights for ``count`` examples, chosen at random."""
        if self.weights is None:
            return None
        table = self._table("weights", _own_operator(network).output_shape)
        return table[torch.randint(len(table), (count,), generator=generator)]


class PriorData(_Measured):
    """Fresh draws of x from the true ``prior``, measured with noise of the true variance.

    >>> import unrolled_vamp as uvamp
    >>> net = uvamp.AMP(uvamp.IIDGaussian(20, 40), uvamp.SoftThreshold())
    >>> data = PriorData(prior=uvamp.BernoulliGaussian(0.1), noise_variance=1e-4)
    >>> data.draw(net, 8, torch.Generator()).y.shape
    torch.Size([8, 20])
    """

    kind = "prior"
    prior: Built[Prior]
    noise_variance: NonNegativeFloat

    def draw(self, network: Any, count: int, generator: torch.Generator) -> Batch:
        operator, like = _own_operator(network), _like(network)
        _check_batch_size(count, operator.input_shape)
        dtype = to_complex(like).dtype if operator.is_complex else like.dtype
        x = self.prior.sample((count, *operator.input_shape), generator, dtype)
        weights = self._drawn_weights(network, len(x), generator)
        return simulate(network, x, self.noise_variance, generator, weights)

    def validation(self, network: nn.Module, generator: torch.Generator) -> list[Batch]:
        count = _validation_count(self, _own_operator(network).input_shape)
        return [self.draw(network, count, generator)]


class LikelihoodData(PriorData):
    """Fresh draws of x from the true ``prior``, measured through the true ``likelihood``.

    >>> import unrolled_vamp as uvamp
    >>> prior = uvamp.BernoulliGaussian(0.1)
    >>> net = uvamp.GeneralizedVAMP(uvamp.IIDGaussian(80, 40), prior, uvamp.Sign())
    >>> data = LikelihoodData(prior=prior, likelihood=uvamp.Sign())
    >>> data.draw(net, 8, torch.Generator()).y.unique()
    tensor([-1.,  1.])
    """

    kind = "likelihood"
    likelihood: Built[Likelihood]
    noise_variance: float = Field(default=0.0, ge=0, le=0)  # The likelihood has its own.
    weights: None = None

    def draw(self, network: Any, count: int, generator: torch.Generator) -> Batch:
        clean = super().draw(network, count, generator)
        return Batch(clean.x, self.likelihood.sample(clean.y, generator))


class _Examples(_Measured):
    """A finite set of examples, of which `split_examples` keeps some for validation."""

    signals: Signals
    validation_fraction: float = Field(default=0.1, gt=0, lt=1)
    reach: int | None = Field(default=None, ge=0)
    _splits: dict[tuple[int, ...] | None, Split] = PrivateAttr(default_factory=dict)

    @abstractmethod
    def _pairs(self, network: nn.Module, rows: Tensor, generator: torch.Generator) -> Batch:
        """The examples in these rows, with their measurements."""

    def split(self, network: nn.Module) -> tuple[Tensor, Split]:
        """All the signals, shaped (count, ...) to suit ``network``, and which of them train."""
        return self.split_for(_operator_if_any(network))

    def split_for(self, operator: Operator | None) -> tuple[Tensor, Split]:
        """The same for an operator. Without one, the signals keep their own shape."""
        shape = None if operator is None else operator.input_shape
        table = self._table("signals", shape)
        if shape not in self._splits:
            self._splits[shape] = split_examples(table, self.validation_fraction, self.reach)
        return table, self._splits[shape]

    def draw(self, network: Any, count: int, generator: torch.Generator) -> Batch:
        signals, (rows, _) = self.split(network)
        _check_batch_size(count, signals.shape[1:])
        drawn = torch.randint(len(rows), (count,), generator=generator)
        return self._pairs(network, rows[drawn], generator)

    def validation(self, network: nn.Module, generator: torch.Generator) -> list[Batch]:
        signals, (_, rows) = self.split(network)
        count = min(len(rows), _validation_count(self, signals.shape[1:]))
        batch = self._pairs(network, rows[torch.arange(count) * len(rows) // count], generator)
        if not batch.x.any():
            raise InputError(
                f"The {count} signals that validate the training are all zero. Remove the signals "
                "that are zero."
            )
        return [batch]


class SignalData(_Examples):
    """Example ``signals``, (count, N) or a file, measured with fresh noise at each step."""

    kind = "signals"
    noise_variance: NonNegativeFloat

    def _pairs(self, network: nn.Module, rows: Tensor, generator: torch.Generator) -> Batch:
        x = to_precision(self.split(network)[0][rows], _like(network))
        weights = self._drawn_weights(network, len(x), generator)
        return simulate(network, x, self.noise_variance, generator, weights)


class PairData(_Examples):
    """``signals`` (count, N) with their real ``measurements`` (count, M): nothing is simulated."""

    kind = "pairs"
    measurements: Signals

    def _pairs(self, network: nn.Module, rows: Tensor, generator: torch.Generator) -> Batch:
        shape = _own_operator(network).output_shape if isinstance(network, Network) else None
        x, y = self.split(network)[0], self._table("measurements", shape)
        if len(y) != len(x):
            raise InputError(
                f"There are {len(x)} signals but {len(y)} measurements. They must come in pairs."
            )
        weights = None if self.weights is None else self._table("weights", shape)
        if weights is not None and len(weights) not in (1, len(y)):
            raise InputError(f"Give one row of weights or {len(y)}, not {len(weights)}.")
        x, y = (to_precision(table[rows], _like(network)) for table in (x, y))
        return Batch(x, y, weights=None if weights is None else weights[rows % len(weights)])
