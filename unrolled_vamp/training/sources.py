"""The built-in kinds of data: draws from a prior, example signals, and measured pairs."""

import math
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator, Field, NonNegativeFloat, PrivateAttr
from torch import Tensor

from unrolled_vamp.core.checks import MAX_MATRIX_ENTRIES, check_finite
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import as_tensor, to_complex, to_precision
from unrolled_vamp.io.arrays import read_signals
from unrolled_vamp.likelihoods.base import Likelihood
from unrolled_vamp.networks.base import Network
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.training.data import Batch, Data
from unrolled_vamp.training.sections import Built, build
from unrolled_vamp.training.split import Split, split_examples

_VALIDATION_ENTRIES = 2**22


def _array_or_file(value: Any) -> Path | Tensor:
    if isinstance(value, dict) and set(value) == {"file"}:
        value = value["file"]
    return Path(value) if isinstance(value, str | os.PathLike) else as_tensor(build(value)).detach()


Signals = Annotated[Path | Tensor, BeforeValidator(_array_or_file)]


def simulate(network: Network, x: Tensor, variance: float, generator: torch.Generator) -> Batch:
    """Measure ``x`` with the network's own operator: y = A x + N(0, variance)."""
    operator = _own_operator(network)
    clean = operator(x.to(operator.device))
    noise = torch.randn(clean.shape, generator=generator, dtype=clean.dtype).to(clean.device)
    told = variance if network.noise_variance is None else None
    return Batch(x, clean + math.sqrt(variance) * noise, noise_variance=told)


def _own_operator(network: Network) -> Operator:
    if network.operator is None:
        raise InputError("This data needs the network to have a matrix. Build it with one.")
    return network.operator


def _like(network: Network) -> Tensor:
    """A number in the precision that the network trains in."""
    return torch.empty(0, dtype=next(network.layers.parameters(), torch.empty(0)).dtype)


def _check_batch_size(count: int, operator: Operator) -> None:
    if count * operator.columns > MAX_MATRIX_ENTRIES:
        raise InputError(
            f"A batch of {count:,} signals is over the limit of {MAX_MATRIX_ENTRIES:,} numbers. "
            "Lower batch_size or validation_size."
        )


def _validation_count(data: Data, operator: Operator) -> int:
    """Unless it is asked for, fewer of long signals, each of which says more."""
    if "validation_size" in data.model_fields_set:
        return data.validation_size
    return min(data.validation_size, max(16, _VALIDATION_ENTRIES // operator.columns))


class PriorData(Data):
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

    def draw(self, network: Network, count: int, generator: torch.Generator) -> Batch:
        operator, like = _own_operator(network), _like(network)
        _check_batch_size(count, operator)
        dtype = to_complex(like).dtype if operator.is_complex else like.dtype
        x = self.prior.sample((count, *operator.input_shape), generator, dtype)
        return simulate(network, x, self.noise_variance, generator)

    def validation(self, network: Network, generator: torch.Generator) -> list[Batch]:
        return [self.draw(network, _validation_count(self, _own_operator(network)), generator)]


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

    def draw(self, network: Network, count: int, generator: torch.Generator) -> Batch:
        clean = super().draw(network, count, generator)
        return Batch(clean.x, self.likelihood.sample(clean.y, generator))


class _Examples(Data):
    """A finite set of examples, of which `split_examples` keeps some for validation."""

    signals: Signals
    validation_fraction: float = Field(default=0.1, gt=0, lt=1)
    layout: Literal["rows", "columns"] | None = None
    _tables: dict[tuple[str, tuple[int, ...]], Tensor] = PrivateAttr(default_factory=dict)
    _splits: dict[tuple[int, ...], Split] = PrivateAttr(default_factory=dict)

    def _pairs(self, network: Network, rows: Tensor, generator: torch.Generator) -> Batch:
        raise NotImplementedError

    def _table(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """The named field as (count, *shape), read and checked once."""
        if (name, shape) not in self._tables:
            source = getattr(self, name)
            label = str(source) if isinstance(source, Path) else name
            if isinstance(source, Path):
                source = read_signals(source, math.prod(shape), self.layout).reshape(-1, *shape)
            table = check_finite(label, source)
            if table.shape[-len(shape) :] != shape:
                raise InputError(
                    f"{label} has shape {tuple(table.shape)}, but for this matrix it must end in "
                    f"{shape}. If each example is a column, transpose it."
                )
            self._tables[name, shape] = table.reshape(-1, *shape)
        return self._tables[name, shape]

    def _split(self, operator: Operator) -> Split:
        if (shape := operator.input_shape) not in self._splits:
            table = self._table("signals", shape)
            self._splits[shape] = split_examples(table, self.validation_fraction)
        return self._splits[shape]

    def draw(self, network: Network, count: int, generator: torch.Generator) -> Batch:
        operator = _own_operator(network)
        _check_batch_size(count, operator)
        rows = self._split(operator).training
        drawn = torch.randint(len(rows), (count,), generator=generator)
        return self._pairs(network, rows[drawn], generator)

    def validation(self, network: Network, generator: torch.Generator) -> list[Batch]:
        operator = _own_operator(network)
        rows = self._split(operator).validation
        count = min(len(rows), _validation_count(self, operator))
        batch = self._pairs(network, rows[torch.arange(count) * len(rows) // count], generator)
        if not batch.x.any():
            raise InputError(
                f"The {count} signals that validate the training are all zero. Remove the signals "
                "that are zero."
            )
        return [batch]

    def _signals(self, network: Network, rows: Tensor) -> Tensor:
        table = self._table("signals", _own_operator(network).input_shape)
        return to_precision(table[rows], _like(network))


class SignalData(_Examples):
    """Example ``signals``, (count, N) or a file, measured with fresh noise at each step."""

    kind = "signals"
    noise_variance: NonNegativeFloat

    def _pairs(self, network: Network, rows: Tensor, generator: torch.Generator) -> Batch:
        return simulate(network, self._signals(network, rows), self.noise_variance, generator)


class PairData(_Examples):
    """``signals`` (count, N) with their real ``measurements`` (count, M): nothing is simulated."""

    kind = "pairs"
    measurements: Signals

    def _pairs(self, network: Network, rows: Tensor, generator: torch.Generator) -> Batch:
        operator = _own_operator(network)
        y = self._table("measurements", operator.output_shape)
        if len(y) != (total := len(self._table("signals", operator.input_shape))):
            raise InputError(
                f"There are {total} signals but {len(y)} measurements. They must come in pairs."
            )
        return Batch(self._signals(network, rows), to_precision(y[rows], _like(network)))
