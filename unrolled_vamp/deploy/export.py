"""Networks as programs that run without this package: ``.pt2`` for torch, ``.onnx`` for ONNX."""

import contextlib
import copy
import importlib.util
import io
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.messages import Message
from unrolled_vamp.core.tensors import abs2, seeded
from unrolled_vamp.io.atomic import atomic_write, check_destination, check_unused
from unrolled_vamp.networks.base import Network
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.priors.base import Prior

Program = Callable[[Tensor], Tensor]

_AGREEMENT_DB = -60
"""The program's median relative error against the network must be below this."""


def _write(module: nn.Module, example: Tensor, path: Path) -> Program:
    """Write the module in the format of the path's suffix, and load it back as a user would."""
    traced = torch.export.export(
        module, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    )
    if path.suffix.lower() == ".pt2":
        # Through memory, because torch reports a full disk as an obscure RuntimeError.
        torch.export.save(traced, buffer := io.BytesIO())
        path.write_bytes(buffer.getbuffer())
        return torch.export.load(path).module()
    import onnxruntime

    torch.onnx.export(
        traced,
        f=path,
        input_names=["y"],
        output_names=["x"],
        dynamic_shapes=({0: "batch"},),
        external_data=False,
        verbose=False,
    )
    runtime = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda y: torch.from_numpy(runtime.run(None, {"y": y.numpy()})[0])


def export(
    net: Network,
    path: str | os.PathLike[str],
    operator: Any = None,
    noise_variance: float | None = None,
    *,
    device: torch.device | str = "cpu",
    overwrite: bool = False,
) -> None:
    """Write the map from y, shaped (batch, M), to x̂, in single precision and for any batch size.

    ``operator`` and ``noise_variance`` are fixed in the file; they default to the network's own.
    A ``.pt2`` program runs on ``device``. The file is run before it is kept, and must agree with
    the network.

    >>> import tempfile, unrolled_vamp as uvamp
    >>> path = Path(tempfile.mkdtemp(), "amp.pt2")
    >>> export(uvamp.AMP(uvamp.IIDGaussian(20, 40), uvamp.SoftThreshold(), depth=1), path)
    >>> torch.export.load(path).module()(torch.ones(7, 20)).shape
    torch.Size([7, 40])
    """
    path = check_destination(path) if overwrite else check_unused(path)
    kind = path.suffix.lower()
    if kind not in (".pt2", ".onnx"):
        raise InputError(f"{path} must end in .pt2 or .onnx.")
    if kind == ".onnx" and not all(map(importlib.util.find_spec, ("onnxscript", "onnxruntime"))):
        raise InputError("Writing ONNX needs the onnx extra: pip install onnxscript onnxruntime.")
    if operator is not None or noise_variance is not None:
        net = net.for_operator(operator, noise_variance)
    net = (
        copy.deepcopy(net)
        .to(device if kind == ".pt2" else "cpu")
        .float()
        .eval()
        .requires_grad_(False)
    )
    y = _example_measurements(net)
    with _quiet():  # The signals are made up, so a warning that they diverge would mislead.
        expected = net(y)
    if kind == ".onnx" and (y.is_complex() or expected.is_complex()):
        culprit = net.denoiser if net.is_complex else net.operator
        raise InputError(
            f"ONNX has no complex numbers, and this {type(culprit).__name__} needs them. Use .pt2."
        )
    with atomic_write(path, overwrite) as temporary, _quiet():
        try:
            actual = _write(net, y[:2], temporary)(y)
        except OSError:
            raise
        except Exception as error:  # The exporters and the runtime share no narrower type.
            reason = str(error).strip().splitlines()[0][:200]
            part = _failing_part(net, y[:2], temporary)
            raise InputError(f"{kind} cannot express {part}: {reason}") from error
        gap = (
            abs2(actual - expected).flatten(1).sum(1) / abs2(expected).flatten(1).sum(1)
        ).median()
        if gap > 10 ** (_AGREEMENT_DB / 10) or not actual.isfinite().all():
            raise InputError(
                f"The {kind} program differs from the network by {10 * gap.log10():.0f} dB, so it "
                "was not kept. A network that is this sensitive to rounding needs damping."
            )


def _example_measurements(net: Network) -> Tensor:
    """Measurements of five signals: from the prior if there is one, or else nearly sparse."""
    operator, generator = net.operator_for(None), seeded(0, "export")
    if operator.batch_shape:
        raise InputError("An exported program has one fixed operator, not one for each sample.")
    denoiser = getattr(net.layers[0], "denoiser", None)
    if isinstance(denoiser, Prior):
        x = denoiser.sample((5, *operator.input_shape), generator)
    else:
        x = torch.randn(5, *operator.input_shape, generator=generator)
        x = x * (torch.rand(x.shape, generator=generator) < 0.05) + 0.01 * x
    y = operator(x.to(operator.device))
    return y if net.likelihood is None else net.likelihood.sample(y, generator)


class _Part(nn.Module):
    """A function of one tensor, as a module that holds the weights of ``part``."""

    def __init__(self, part: nn.Module, call: Program) -> None:
        super().__init__()
        self.part, self.call = part, call

    def forward(self, y: Tensor) -> Tensor:
        return self.call(y)


def _failing_part(net: Network, y: Tensor, path: Path) -> str:
    """Export the operator and the denoiser alone, to say which is at fault."""
    operator: Operator = net.operator_for(None)
    x, variance = net(y), operator.per_signal(torch.ones(1, device=y.device))

    def solve(y: Tensor) -> Tensor:
        problem = net.make_problem(y)
        message = Message(operator.adjoint(y), problem.power, operator.groups)
        if not net.solves:
            return message.value
        return operator.solve(message, problem.prepared, problem.noise_variance).step

    trials = [("operator", _Part(operator, solve), y)]
    if hasattr(net.layers[0], "denoiser"):
        denoiser = net.denoiser
        denoise = _Part(denoiser, lambda r: denoiser(Message(r, variance, operator.groups)).value)
        trials.append(("denoiser", denoise, x))
    for role, trial, example in trials:
        try:
            _write(trial, example, path)
        except Exception:
            return f"the {role} ({type(getattr(trial.part, 'module', trial.part)).__name__})"
    return f"the layers ({type(net.layers[0]).__name__})"


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporters log their inner workings, which would bury the one message that matters."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
