"""The base class of operators that are built around another one."""

from typing import Any

from torch import Tensor

from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.random.ensembles import Spectrum


class Wrapper(Operator):
    """An operator with the shapes, the measurements and the spectrum of an inner ``operator``.

    Subclasses define both products and the solve, and override whatever else they change.
    """

    def __init__(self, operator: Operator) -> None:
        super().__init__(operator.input_shape, operator.output_shape)
        self.operator, self.batch_shape = operator, operator.batch_shape
        self.rows, self.columns = operator.rows, operator.columns
        self.isotropic = operator.isotropic
        self.is_complex, self.real_signals = operator.is_complex, operator.real_signals

    @property
    def has_gradient(self) -> bool:
        return self.operator.has_gradient

    def measured(self, like: Tensor) -> Tensor | None:
        return self.operator.measured(like)

    def measurement_count(self, like: Tensor) -> Tensor | int:
        return self.operator.measurement_count(like) * (self.rows // self.operator.rows)

    def energy(self, like: Tensor) -> Tensor:
        return self.operator.energy(like)

    def prepare(self, y: Tensor) -> Any:
        return self.operator.prepare(y)

    def observe(self, prepared: Any, y: Tensor) -> Any:
        return self.operator.observe(prepared, y)

    def singular_spectrum(self) -> Spectrum:
        return self.operator.singular_spectrum()
