"""VAMP's time over that of its matrix products alone."""

import time

import torch
from timing import median_seconds

import unrolled_vamp as uvamp
from unrolled_vamp.evaluation.measured import nmse_db

PRIOR, NOISE = uvamp.BernoulliGaussian(0.1), 2e-5


def draw(matrix, count, seed):
    generator = torch.Generator().manual_seed(seed)
    x = PRIOR.sample((count, matrix.shape[1]), generator, torch.float64)
    noise = torch.randn(count, len(matrix), generator=generator, dtype=torch.float64)
    return x, x @ matrix.T + NOISE**0.5 * noise


def floor_row(columns, batch, device):
    matrix = uvamp.IIDGaussian(columns // 2, columns).sample()
    x, y = (part.float().to(device) for part in draw(matrix, batch, seed=1))
    net = uvamp.VAMP(matrix.to(device), PRIOR, NOISE, depth=10)
    basis = matrix.float().to(device)

    def products():
        for _ in range(net.depth):
            (x @ basis.T) @ basis

    compiled, frozen = torch.compile(net, fullgraph=True, dynamic=False), uvamp.freeze(net, y)
    floor, *times = median_seconds(
        products,
        lambda: net(y),
        lambda: compiled(y),
        lambda: frozen(y),
        repeats=max(15, min(201, int(2e7 / x.numel()))),
    )
    ratios = " | ".join(f"{seconds / floor:.2f}×" for seconds in times)
    accuracy = nmse_db(frozen(y), x)
    return f"| {columns}, {batch} | {1e3 * floor:.3g} ms | {ratios} | {accuracy:.1f} dB |"


def scaling_rows(device):
    matrix = uvamp.IIDGaussian(250, 500).sample()
    y = draw(matrix, 10_000, seed=1)[1].float().to(device)
    shallow, deep = (uvamp.VAMP(matrix.to(device), PRIOR, NOISE, depth) for depth in (10, 100))
    base, wide, long = median_seconds(
        lambda: shallow(y[:1000]), lambda: shallow(y), lambda: deep(y[:1000]), repeats=15
    )
    yield f"Ten times the batch: {wide / base:.1f}× the time; the depth: {long / base:.1f}×."
    for columns in (500, 4096):
        matrix = uvamp.IIDGaussian(columns // 2, columns).sample().to(device)
        start = time.perf_counter()
        torch.linalg.svd(matrix.T, full_matrices=False)[1].cpu()
        svd = time.perf_counter() - start
        (ours,) = median_seconds(lambda matrix=matrix: uvamp.Dense(matrix), repeats=1)
        yield f"Factorization at N = {columns}: {1e3 * ours:.0f} ms (an SVD: {1e3 * svd:.0f} ms)."


@torch.no_grad()
def report(device):
    print("| N, batch | floor | eager | `torch.compile` | `freeze` | NMSE |")
    print("| --- | --- | --- | --- | --- | --- |")
    for columns, batch in ((500, 1000), (500, 1)):
        print(floor_row(columns, batch, device), flush=True)
    print("", *scaling_rows(device), "", sep="\n", flush=True)
