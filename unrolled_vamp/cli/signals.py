"""How ``reconstruct`` reads the measurements of signals, and recovers them in chunks."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch

from unrolled_vamp.cli.console import warn
from unrolled_vamp.cli.job import Job
from unrolled_vamp.cli.problem import load_network, operator_of
from unrolled_vamp.core import chunks
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.tensors import as_tensor
from unrolled_vamp.deploy.compilation import compiled_if_repaid
from unrolled_vamp.evaluation.assessment import assess_run
from unrolled_vamp.evaluation.result import describe_undetermined
from unrolled_vamp.evaluation.weighting import network_estimator, with_weights
from unrolled_vamp.io.arrays import open_matrix, orient, read_described, read_matrix
from unrolled_vamp.operators.streamed import is_streamed
from unrolled_vamp.tasks.sparse.reconstruction import Reconstructor

# The results that are one number for each signal.
PER_SIGNAL = ("predicted_nmse", "verdict", "noise_variance", "iterations", "missing", "set_aside")


def _read_measurements(given: Mapping[str, Any], shape: tuple[int, ...]) -> Any:
    """The array y, shaped (*batch, *shape), from a file with a signal in each row or column."""
    y, name = read_described(given["measurements"], math.prod(shape), gaps=True)
    if len(shape) > 1 and y.shape[-len(shape) :] == shape:
        return y
    y = orient(y, math.prod(shape), given["layout"], name)
    return y.reshape(*y.shape[:-1], *shape)


def read_weights(given: Mapping[str, Any], y: Any, shape: tuple[int, ...]) -> Any:
    """The weights, shaped as y, from a file that is laid out as y's is or holds one signal's."""
    if given["weights"] is None:
        return np.broadcast_to(np.float32(1), y.shape)
    weights = _read_measurements({**given, "measurements": given["weights"]}, shape)
    if weights.size not in (math.prod(shape), y.size):
        raise InputError(
            f"{given['weights']} holds {weights.size:,} weights. Give {math.prod(shape):,} for all "
            f"signals to share, or one for each of the {y.size:,} measurements."
        )
    return np.broadcast_to(weights.reshape(y.shape if weights.size == y.size else shape), y.shape)


def _read_problem(given: Mapping[str, Any], job: Job) -> tuple[Any, Any]:
    """A and y. A large matrix stays on disk, and the job makes an operator of it."""
    matrix = open_matrix(given["matrix"])
    y = _read_measurements(given, matrix.shape[:1])
    pieces = math.ceil(y.size / len(matrix) / chunks.chunk_size(max(matrix.shape), given["device"]))
    return job.operator(matrix, pieces).to(given["device"]) if is_streamed(matrix) else matrix, y


def from_model(given: Mapping[str, Any], job: Job) -> tuple[Any, Callable, Any, list[int]]:
    """y, the function that recovers a chunk of it, the operator, and the undetermined unknowns."""
    model, noise, device = given["model"], given["noise_variance"], given["device"]
    network = load_network(model, device, finds_noise=noise is None)
    if given["matrix"]:
        matrix, y = _read_problem(given, job)
        operator = network.operator_for(matrix).to(device)
    else:
        operator = operator_of(network, model, None).to(device)
        y = _read_measurements(given, operator.output_shape)
    if network.operator is None and not network.recipe:
        # A learned prior prepares its start for its own operator once, and not for every chunk.
        network = network.for_operator(operator).to(device)
    if network.solves and noise is None and network.noise_variance is None:
        raise InputError(f"The model {model} needs --noise-variance.")
    work = y.size / operator.rows * operator.columns * network.depth
    run = compiled_if_repaid(network.run, work)

    def assess(chunk: Any, weights: Any) -> Any:
        problem = network.make_problem(chunk, operator, noise, weights=weights)
        return assess_run(network, run(problem) if weights is None else network.run(problem))

    @torch.no_grad()
    def recover(chunk: Any, weights: Any) -> Any:
        estimator = network_estimator(network, operator)
        return with_weights(assess, operator, chunk, weights, estimator, noise)

    return y, recover, operator, []


def from_matrix(given: Mapping[str, Any], job: Job) -> tuple[Any, Callable, Any, list[int]]:
    """As :func:`from_model`, with a prior that is fitted to each signal."""
    matrix, y = _read_problem(given, job)
    # A wavelet's name may hold a dot, as bior2.2 does, but a file's suffix starts with a letter.
    basis = given["basis"]
    atoms = read_matrix(basis) if basis and re.search(r"\.[a-zA-Z]", basis) else basis
    solver = Reconstructor(
        matrix, prior=given["prior"] or "auto", basis=atoms, device=given["device"]
    )
    solver.expect(y.size // y.shape[-1])
    assert solver.undetermined is not None
    if (undetermined := solver.undetermined).any():
        warn(describe_undetermined(undetermined, first=1))
    solve = functools.partial(solver, noise_variance=given["noise_variance"])
    return y, solve, solver.operator, undetermined.nonzero().squeeze(1).tolist()


def solve_in_chunks(
    solve: Callable,
    operator: Any,
    y: Any,
    weights: Any,
    device: str,
    kept: Collection[str] | None,
    job: Job,
) -> dict[str, Any]:
    """The results as arrays by name, with y's batch shape.

    Of the results that are as large as x, only those ``kept`` outlive their chunk. None keeps all.
    """
    batch, rows = y.shape[: -len(operator.output_shape)], y.reshape(-1, *operator.output_shape)
    size = chunks.chunk_size(max(operator.rows, operator.columns), device)
    weights, starts = weights.reshape(rows.shape), range(0, len(rows), size)

    def work(start: int) -> dict[str, torch.Tensor]:
        chunk, own = (as_tensor(each[start : start + size]).to(device) for each in (rows, weights))
        result = solve(chunk, weights=own)
        every = [field.name for field in dataclasses.fields(result) if field.name != "undetermined"]
        names = [name for name in every if kept is None or name in (*kept, *PER_SIGNAL)]
        return {name: getattr(result, name) for name in names}

    pieces, results = job.map(work, starts), {}
    job.finish()
    for start, piece in zip(starts, pieces, strict=True):
        for name, tensor in piece.items():
            values = tensor.numpy(force=True)
            if name not in results:
                results[name] = np.empty((len(rows), *values.shape[1:]), values.dtype)
            results[name][start : start + size] = values
    return {name: values.reshape((*batch, *values.shape[1:])) for name, values in results.items()}
