"""What a recovery returns: the estimate, and how good it is."""

import dataclasses
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_positive
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.evaluation.verdict import Verdict, list_some, summarize


@dataclasses.dataclass(repr=False, eq=False)
class Assessment:
    """Estimates with a verdict on each. ``print`` gives a summary."""

    estimate: Tensor
    """x̂, shaped (*batch, N)."""
    variance: Tensor
    """Each entry's expected squared error, shaped as the estimate."""
    predicted_nmse: Tensor
    """The expected ‖x̂ − x‖² / ‖x‖², linear, shaped (*batch,). NaN means unknown."""
    verdict: Tensor
    """The code of each signal's :class:`Verdict`, shaped (*batch,)."""
    noise_variance: Tensor
    """σ², as it was given or as the layers found it, shaped (*batch,)."""

    @property
    def reliable(self) -> Tensor:
        """Whether each estimate can be trusted, shaped (*batch,)."""
        return self.verdict == int(Verdict.RELIABLE)

    @property
    def reason(self) -> Any:
        """Why: a string for one signal, nested lists of strings for a batch."""
        return self._texts([verdict.reason for verdict in Verdict])

    @property
    def advice(self) -> Any:
        """What to do about it, shaped as :attr:`reason`; empty where the estimate is reliable."""
        return self._texts([verdict.advice for verdict in Verdict])

    def _texts(self, texts: list[str]) -> Any:
        chosen = np.array(texts, dtype=object)[self.verdict.cpu().numpy()]
        return np.asarray(chosen, dtype=object).tolist()

    def __repr__(self) -> str:
        return summarize(self.verdict)


class _OnDemand:
    """A field that may be given as a function of its name, to be called when it is first read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type) -> Tensor:
        if instance is None:  # This tells dataclasses that it has no default.
            raise AttributeError(self.name)
        fields = vars(instance)
        if callable(fields[self.name]):
            fields[self.name] = fields[self.name](self.name)
        return fields[self.name]

    def __set__(self, instance: Any, value: Tensor | Callable[[str], Tensor]) -> None:
        vars(instance)[self.name] = value


@dataclasses.dataclass(repr=False, eq=False)
class Recovery(Assessment):
    """The result of :func:`reconstruct`."""

    iterations: Tensor
    """How many iterations each signal took over all attempts, shaped (*batch,)."""
    undetermined: Tensor
    """Which unknowns (coefficients, in a basis) have a zero or a duplicate column, shaped (N,)."""
    inclusion: _OnDemand = _OnDemand()
    """The probability that each entry (each coefficient, in a basis) is not zero."""
    unbiased: _OnDemand = _OnDemand()
    """x plus roughly Gaussian error: the centre of the confidence intervals."""
    standard_error: _OnDemand = _OnDemand()
    """That error's deviation, shaped as the estimate."""

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The lower and upper ends of a confidence interval for each entry of x.

        For complex signals, they bound the real and the imaginary part separately.
        """
        return confidence_interval(self.unbiased, self.standard_error, level)

    def __repr__(self) -> str:
        lines = [super().__repr__()]
        if self.undetermined.any():
            lines.append(describe_undetermined(self.undetermined))
        return "\n".join(lines)


def confidence_interval(centre: Tensor, deviation: Tensor, level: float) -> tuple[Tensor, Tensor]:
    """The centre minus and plus the normal quantile for ``level`` times the deviation."""
    if check_positive("level", level) >= 1:
        raise InputError(f"level must be below 1, as in 0.95, not {level}.")
    reach = NormalDist().inv_cdf((1 + level) / 2) * deviation
    if centre.is_complex():
        reach = reach * 0.5**0.5
        real, imaginary = centre.real, centre.imag
        return torch.complex(real - reach, imaginary - reach), torch.complex(
            real + reach, imaginary + reach
        )
    return centre - reach, centre + reach


def describe_undetermined(undetermined: Tensor, first: int = 0) -> str:
    """A sentence that names the unknowns behind zero or duplicate columns."""
    columns = list_some(undetermined.nonzero().squeeze(1), first)
    return (
        f"Columns {columns} (counting from {first}) are zero or duplicates, so their unknowns "
        "cannot be determined."
    )
