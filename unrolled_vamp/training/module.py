"""A network as a LightningModule."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, nn

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import decibels
from unrolled_vamp.deploy.compilation import compiled_if_repaid
from unrolled_vamp.networks.base import Network
from unrolled_vamp.training.data import Batch, Data
from unrolled_vamp.training.muon import Muon
from unrolled_vamp.training.stages import Stage, stacks_of

MAX_GRADIENT_NORM = 1.0


def _with_stacks(network: nn.Module, stacks: dict[str, nn.ModuleList]) -> nn.Module:
    """A shallow copy of the network that runs these layers. It shares everything else."""
    if not isinstance(network, Network):
        return stacks["layers"][0]
    view = copy.copy(network)
    view._modules = network._modules | stacks
    return view


def _compiled(layer: nn.Module) -> nn.Module:
    """A compiled copy on the same weights. Layers of one class share their compiled code."""
    twin = copy.copy(layer)
    twin.forward = compiled_if_repaid(layer.forward, math.inf)
    return twin


class NetworkModule(LightningModule):
    """Trains a network in any Lightning Trainer, on batches that are a `Batch` or an (x, y) pair.

    ``stage`` gives the loss, the learning rates and the length of their decay, which without it
    is the Trainer's. Gradients are clipped, and a step whose gradient is not finite is skipped and
    counted in ``skipped``. With ``compile``, training steps run compiled layers. Override `loss`
    for a loss of your own.
    """

    def __init__(
        self,
        network: nn.Module,
        stage: Stage | None = None,
        data: Data | None = None,
        compile: bool = False,
    ) -> None:
        super().__init__()
        self.network, self.stage, self.data = network, stage or Stage(), data
        self.first_step, self.skipped = 0, 0  # A resumed run sets both.
        self._stacks = {
            name: nn.ModuleList(map(_compiled, stack)) if compile else stack
            for name, stack in stacks_of(network).items()
        }

    def forward(self, *arguments: Any, **keywords: Any) -> Tensor:
        return self.network(*arguments, **keywords)

    def loss(self, batch: Batch) -> Tensor:
        """The number to minimize on one batch."""
        stacks = {name: stack[: self.stage.depth] for name, stack in self._stacks.items()}
        return self.stage.loss(_with_stacks(self.network, stacks), batch, self._data())

    def _data(self) -> Data | None:
        datamodule = getattr(self._trainer, "datamodule", None)
        return self.data or getattr(datamodule, "data", None)

    def training_step(self, batch: Sequence[Any], index: int) -> Tensor:
        loss = self.loss(Batch(*batch))
        if not loss.requires_grad:
            raise InputError(
                f"The {self.stage.loss.kind} loss depends on none of the parameters being trained. "
                "Check the network's learn and the stage's only."
            )
        if self.trainer.world_size > 1:  # DDP waits for a gradient of every weight, used or not.
            weights = (weight for weight in self.parameters() if weight.requires_grad)
            loss = loss + 0 * sum(weight.real.sum() for weight in weights)
        if self.logger is not None:
            self.log("loss", loss, prog_bar=True, batch_size=len(batch[0]))
        return loss

    def validation_step(self, batch: Sequence[Any], index: int) -> None:
        errors = self.stage.loss.errors(self.network, Batch(*batch), self._data())
        levels = decibels(errors).float()
        values = {f"nmse_db/layer_{k:02}": value for k, value in enumerate(levels, start=1)}
        self.log_dict(values, batch_size=len(batch[0]), sync_dist=True)
        self.log("val_nmse_db", levels[-1], True, batch_size=len(batch[0]), sync_dist=True)

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        stage = self.stage
        if stage.schedule != "end-to-end" and stage.depth is None:
            raise InputError("A layer-wise stage needs a Trainer for each of stage.expand(depth).")
        if "steps" not in stage.model_fields_set:
            planned = self.trainer.estimated_stepping_batches + self.first_step
            if 0 < planned < math.inf:
                stage = stage.model_copy(update={"steps": int(planned)})
        # Most parameters are scalars, and updating them one by one is slow, so Adam is fused. Under
        # mixed precision it must not be: Lightning leaves a fused optimizer's gradients scaled.
        is_mixed = isinstance(getattr(self._trainer, "precision_plugin", None), MixedPrecision)
        fused = not is_mixed and not any(weight.is_complex() for weight in self.parameters())
        groups = stage.parameter_groups(self.network)
        kind = Muon if stage.optimizer == "muon" else torch.optim.Adam
        optimizer = kind(groups, betas=(0.9, 0.99), fused=fused)
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: stage.rate_factor(self.first_step + step)
        )
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        # The gradients are already averaged over the ranks, so all ranks skip the same steps.
        trained = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if not torch.nn.utils.clip_grad_norm_(trained, MAX_GRADIENT_NORM).isfinite():
            optimizer.zero_grad(set_to_none=True)
            self.skipped += 1

    def configure_gradient_clipping(self, *arguments: Any, **keywords: Any) -> None:
        # A skipped step has no gradients, on which clipping by value fails.
        if any(weight.grad is not None for weight in self.parameters()):
            super().configure_gradient_clipping(*arguments, **keywords)
