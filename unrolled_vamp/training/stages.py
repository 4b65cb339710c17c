"""Stages of training: what is trained, on which loss, and how fast."""

import math
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt
from torch import nn

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.values import Offset, Tunable
from unrolled_vamp.networks.base import Network
from unrolled_vamp.training.data import Data
from unrolled_vamp.training.losses import Loss, Reconstruction
from unrolled_vamp.training.sections import Section

# The default learning rates, chosen by experiment: for our own θ, and for neural weights.
SCALAR_RATE, WEIGHT_RATE = 3e-2, 1e-3


def as_list(value: Any) -> Any:
    """A single name or stage as a list of one. Anything else stays as it is."""
    return [value] if isinstance(value, str | dict | Stage) else value


class Stage(Section):
    """One run of Adam, with a short warm-up and a cosine decay.

    Attributes:
        steps: Optimizer steps; for each layer, under a layer-by-layer schedule.
        batch_size: Signals in a step, over all devices together.
        learning_rate: By default 1e-3 for the weights of neural networks and 3e-2 for the rest.
        learning_rates: The rates of the parameters whose names contain the keys.
        only: Train just the parameters whose names contain one of these.
        loss: What to minimize.
        optimizer: ``muon`` trains a convolutional network in far fewer steps.
        schedule: ``layerwise`` trains the first layer, then the first two, and so on; ``greedy``
            does the same but holds the earlier layers fixed.
        depth: Train the first ``depth`` layers, as a network of their own.
        data: This stage's own training data, in place of the run's.
        validate_every: Steps between validations, at each of which the run is saved.

    >>> [stage.depth for stage in Stage(steps=50, schedule="layerwise").expand(3)]
    [1, 2, 3]
    """

    steps: int = Field(default=500, ge=1, le=10**9)
    batch_size: int = Field(default=128, ge=1, le=10**6)
    learning_rate: PositiveFloat | None = None
    learning_rates: dict[str, PositiveFloat] = Field(default={})
    only: Annotated[list[str], BeforeValidator(as_list)] = Field(default=[])
    loss: Annotated[Loss, BeforeValidator(Loss.choose)] = Reconstruction()
    optimizer: Literal["adam", "muon"] = "adam"
    schedule: Literal["end-to-end", "layerwise", "greedy"] = "end-to-end"
    depth: PositiveInt | None = None
    data: Annotated[Data, BeforeValidator(Data.choose)] | None = None
    validate_every: PositiveInt | None = None

    def expand(self, layers: int) -> list["Stage"]:
        """The runs of the optimizer that this stage means for a network of ``layers`` layers."""
        last = self.depth or layers
        if last > layers:
            raise InputError(f"A stage has depth {last}, but the network has {layers} layers.")
        first = last if self.schedule == "end-to-end" else 1
        return [self.model_copy(update={"depth": depth}) for depth in range(first, last + 1)]

    def validates_after(self, step: int) -> bool:
        """Whether to validate once ``step`` steps are done."""
        interval = self.validate_every or min(250, max(50, self.steps // 10))
        return step % interval == 0 or step == self.steps

    def rate_factor(self, step: int) -> float:
        """The multiple of the learning rates at ``step``: it rises to 1, then falls to 0.01."""
        warm_up = min(1.0, (step + 1) / min(50, 1 + self.steps / 20))
        return warm_up * (0.505 + 0.495 * math.cos(math.pi * min(1.0, step / self.steps)))

    def parameter_groups(self, network: nn.Module) -> list[dict[str, Any]]:
        """The parameters that this stage trains, by learning rate, as an optimizer takes them."""
        trainable = {name: p for name, p in network.named_parameters() if p.requires_grad}
        if not trainable:
            raise InputError("The network has nothing to learn. Build it with learn=True.")
        for part in [*self.only, *self.learning_rates]:
            if not any(part in name for name in trainable):
                names = {name.split(".", 2)[-1] for name in trainable}
                raise InputError(
                    f"No trainable parameter has {part!r} in its name. "
                    f"The names end in {', '.join(sorted(names)[:20])}."
                )
        depth, stacks = self.depth or depth_of(network), stacks_of(network).values()
        first = depth - 1 if self.schedule == "greedy" else 0
        # A parameter that several layers share is trained if any of those layers is.
        trained = {p for stack in stacks for p in stack[first:depth].parameters()}
        fixed = {p for stack in stacks for p in stack.parameters()} - trained
        weights = _neural_weights(network)
        groups: dict[float, list[nn.Parameter]] = {}
        for name, parameter in trainable.items():
            if parameter in fixed or (self.only and not any(part in name for part in self.only)):
                continue
            rate = self.learning_rate or (WEIGHT_RATE if parameter in weights else SCALAR_RATE)
            rate = next((own for part, own in self.learning_rates.items() if part in name), rate)
            groups.setdefault(rate, []).append(parameter)
        return [{"params": parameters, "lr": rate} for rate, parameters in groups.items()]


def stacks_of(module: nn.Module) -> dict[str, nn.ModuleList]:
    """Each stack of a network's layers, by name. Any other module counts as a single layer."""
    if not isinstance(module, Network):
        return {"layers": nn.ModuleList([module])}
    return {name: getattr(module, name) for name in module.stacks}


def depth_of(module: nn.Module) -> int:
    """The number of layers in a network, and 1 for any other module."""
    return module.depth if isinstance(module, Network) else 1


def _neural_weights(network: nn.Module) -> set[nn.Parameter]:
    """The weights of neural networks. Unlike a `Tunable`'s θ, they need a small learning rate."""
    return {
        parameter
        for module in network.modules()
        for parameter in module.parameters(recurse=False)
        if (parameter.ndim > 1 and not isinstance(module, Tunable | Offset))
        or type(module).__module__.startswith("torch.")
    }
