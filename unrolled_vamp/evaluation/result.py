"""What a recovery returns: the estimate, and how good it is."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from statistics import NormalDist
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from unrolled_vamp.core.checks import check_positive
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.evaluation.verdict import Verdict, list_some, summarize

_ONE, _NONE = torch.ones(()), torch.tensor(0)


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
    _: dataclasses.KW_ONLY
    weights: Tensor = _ONE
    """The weights in force, shaped as y: as given, and lowered at gaps and outliers."""
    missing: Tensor = _NONE
    """How many of each signal's measurements are missing, shaped (*batch,)."""
    set_aside: Tensor = _NONE
    """How many had their weights lowered, as outliers or for strong noise, shaped (*batch,)."""

    @property
    def reliable(self) -> Tensor:
        """Whether each estimate can be trusted, shaped (*batch,)."""
        return self.verdict == int(Verdict.RELIABLE)

    @property
    def reason(self) -> Any:
        """Each verdict in words: a string for one signal, and nested lists for a batch."""
        return self._texts("reason")

    @property
    def advice(self) -> Any:
        """What to do about each verdict, shaped as :attr:`reason`. It is empty if reliable."""
        return self._texts("advice")

    def _texts(self, field: str) -> Any:
        text = np.vectorize(lambda code: getattr(Verdict(code), field), otypes=[object])
        return text(self.verdict.cpu().numpy()).tolist()

    def __repr__(self) -> str:
        counts = int(self.missing.sum()), int(self.set_aside.sum())
        return "\n".join([summarize(self.verdict), *describe_weights(*counts)])


class _OnDemand:
    """A dataclass field that holds a tensor, or a function that is called when it is first read.

    The function returns a dict of fields by name, so that one computation fills several of them.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type) -> Tensor:
        if instance is None:  # This tells dataclasses that the field has no default.
            raise AttributeError(self.name)
        fields = vars(instance)
        if callable(fields[self.name]):
            fields.update(fields[self.name]())
        return fields[self.name]

    def __set__(self, instance: Any, value: Tensor | Callable[[], dict[str, Tensor]]) -> None:
        vars(instance)[self.name] = value


@dataclasses.dataclass(repr=False, eq=False)
class Recovery(Assessment):
    """The result of :func:`reconstruct`. A number that the method cannot give is NaN."""

    iterations: Tensor
    """How many iterations each signal took over all attempts, shaped (*batch,)."""
    undetermined: Tensor | None
    """Which unknowns (coefficients, in a basis) have a zero or a duplicate column, shaped (N,).

    It is None where the prior is an object and A is too large to form, or differs by signal.
    """
    inclusion: _OnDemand = _OnDemand()
    """P(x ≠ 0 | y) for each entry (each coefficient, in a basis). NaN under a learned prior."""
    unbiased: _OnDemand = _OnDemand()
    """x plus a roughly Gaussian error, shaped as the estimate. NaN under a learned prior."""
    standard_error: _OnDemand = _OnDemand()
    """The standard deviation of that error, shaped as the estimate. NaN under a learned prior."""

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The lower and upper ends of an interval that holds each entry of x with this probability.

        It is the confidence interval ``unbiased`` ± z · ``standard_error``. A learned prior gives
        no unbiased estimate, so there it is the credible interval ``estimate`` ± z · √``variance``.
        For complex signals, the ends bound the real and the imaginary part separately.
        """
        is_known = ~self.standard_error.isnan()
        return confidence_interval(
            self.unbiased.where(is_known, self.estimate),
            self.standard_error.where(is_known, self.variance.sqrt()),
            level,
        )

    def __repr__(self) -> str:
        if self.undetermined is None or not self.undetermined.any():
            return super().__repr__()
        return f"{super().__repr__()}\n{self._why_undetermined()}"

    def _why_undetermined(self) -> str:
        """A sentence that names the undetermined unknowns, and any missing measurements."""
        assert self.undetermined is not None
        if not self.missing.any():
            return describe_undetermined(self.undetermined)
        gaps = (self.weights == 0).reshape(self.missing.numel(), -1).any(0)
        lost, unknowns = (list_some(m.nonzero().squeeze(1), 0) for m in (gaps, self.undetermined))
        return (
            f"Measurements {lost} (counting from 0) are missing, and the others cannot determine "
            f"unknowns {unknowns}."
        )


Result = TypeVar("Result", bound=Assessment)
_NOT_GATHERED = ("weights", "missing", "set_aside", "undetermined")


def gathered(results: Sequence[Result], index: Tensor) -> Result:
    """The signals at ``index`` among those of all these results, which one method has given.

    The batch shape is that of the index. Fields that are computed when they are read stay so.
    """
    axes, whole = [result.verdict.ndim for result in results], copy.copy(results[0])
    later = [name for name, field in vars(whole).items() if callable(field)]
    known = vars(whole).keys() - {*later, *_NOT_GATHERED}
    vars(whole).update(_joined([vars(result) for result in results], known, axes, index))
    if later:  # One function computes all of them.
        functions = [vars(result)[later[0]] for result in results]
        join = functools.partial(_joined, functions, later, axes, index)
        vars(whole).update(dict.fromkeys(later, join))
    return whole


def _joined(
    parts: Sequence[Any], names: Iterable[str], axes: Sequence[int], index: Tensor
) -> dict[str, Tensor]:
    """The named fields at ``index``. A part is a dict or gives one, and has so many ``axes``."""
    parts = [part() if callable(part) else part for part in parts]
    pairs = list(zip(parts, axes, strict=True))
    return {
        name: torch.cat([part[name].unsqueeze(0).flatten(0, n) for part, n in pairs])[index]
        for name in names
    }


def describe_weights(missing: int, set_aside: int) -> list[str]:
    """A sentence on the missing measurements and one on those set aside, where there are any."""
    lines = {
        f"Missing measurements: {missing:,}.": missing,
        f"Measurements set aside as outliers, or weighed less as noisy: {set_aside:,}.": set_aside,
    }
    return [line for line, count in lines.items() if count]


def confidence_interval(centre: Tensor, deviation: Tensor, level: float) -> tuple[Tensor, Tensor]:
    """The centre minus and plus the normal quantile for ``level`` times the deviation."""
    if check_positive("level", level) >= 1:
        raise InputError(f"level must be below 1, as in 0.95, not {level}.")
    reach = NormalDist().inv_cdf((1 + level) / 2) * deviation
    if centre.is_complex():  # Each part has half of the variance.
        reach = torch.complex(reach, reach) * 0.5**0.5
    return centre - reach, centre + reach


def describe_undetermined(undetermined: Tensor, first: int = 0) -> str:
    """A sentence that names the zero and duplicate columns, counted from ``first``."""
    columns = list_some(undetermined.nonzero().squeeze(1), first)
    return (
        f"Columns {columns} (counting from {first}) are zero or duplicates, so their unknowns "
        "cannot be determined from y."
    )
