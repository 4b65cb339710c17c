"""A training step's time over that of its forward and backward matrix products alone.

    python benchmarks/training_step.py [--device cuda] [BATCH ...]

A step is the loss, its gradient, the clipping and Adam, on a batch that is already drawn.
"""

import argparse

import torch
from timing import median_seconds

from unrolled_vamp.training import NetworkModule, Stage, read_recipe


def training_step(network, batch, compile):
    module = NetworkModule(network, Stage(steps=1000), compile=compile)
    optimizer = module.configure_optimizers()["optimizer"]

    def step():
        optimizer.zero_grad()
        module.loss(batch).backward()
        module.on_before_optimizer_step(optimizer)
        optimizer.step()

    return step


def row(size, device):
    recipe = read_recipe("lvamp")
    eager, compiled = (recipe.network().to(device) for _ in range(2))
    batch = recipe.data.draw(eager, size, torch.Generator().manual_seed(0))
    batch = batch._replace(x=batch.x.to(device))
    basis = eager.operator.matrix().float()

    def products():
        for _ in range(2 * eager.depth):
            (batch.x @ basis.T) @ basis

    steps = training_step(eager, batch, False), training_step(compiled, batch, True)
    floor, *times = median_seconds(products, *steps, repeats=11)
    return f"| {size} | {1e3 * floor:.3g} ms | " + "".join(f"{t / floor:.2f}× | " for t in times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("batches", nargs="*", type=int, default=[128, 1000])
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    print("| batch | floor | eager | compiled |\n| --- | --- | --- | --- |")
    for size in arguments.batches:
        print(row(size, arguments.device), flush=True)
