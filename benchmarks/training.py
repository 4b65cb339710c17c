"""Train the recipes for sparse signals and measure them on fresh ones.

    python benchmarks/training.py [ROW ...] [--keep DIR]

The row "alista" needs alista-matrix.mat and alista-signals.npy in the folder UNROLLED_VAMP_DATA.
"""

import argparse
import os
import time
from pathlib import Path

from unrolled_vamp import VAMP
from unrolled_vamp.evaluation.measured import evaluate
from unrolled_vamp.io.arrays import read_signals
from unrolled_vamp.training import read_recipe
from unrolled_vamp.training.recipes.changes import Changes

DATA = Path(os.environ.get("UNROLLED_VAMP_DATA", "."))
ROWS = {
    "lvamp": ("lvamp", Changes()),
    "lvamp-6": ("lvamp", Changes(depth=6)),
    "lamp": ("lamp", Changes()),
    "lamp-soft": ("lamp-soft", Changes()),
    "alista": ("noiseless", Changes(matrix=str(DATA / "alista-matrix.mat"))),
}
TEST_SIGNALS = 10_000


def measure(row: str, keep: Path | None) -> str:
    recipe = read_recipe(*ROWS[row])
    prior, noise = recipe.data.prior, recipe.data.noise_variance
    signals = prior
    if row == "alista":
        signals = read_signals(DATA / "alista-signals.npy", 500).astype("float32")
    started = time.process_time()
    trained = recipe.train(folder=keep and keep / row).network
    seconds = time.process_time() - started
    networks = recipe.network(), trained, VAMP(trained.operator, prior, noise, trained.depth)
    before, after, matched = (evaluate(n, signals, noise, count=TEST_SIGNALS) for n in networks)
    predicted = f"{after.predicted_nmse_db[-1]:.2f}" if after.predicted_nmse_db else "none"
    return (
        f"| {row} | {trained.depth} | {before.nmse_db[-1]:.2f} | {after.nmse_db[-1]:.2f} "
        f"| {predicted} | {matched.nmse_db[-1]:.2f} | {seconds:.0f} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; by default all")
    parser.add_argument("--keep", type=Path, help="a folder to keep the runs in")
    arguments = parser.parse_args()
    print("| row | layers | untrained | trained | state evolution | matched VAMP | CPU seconds |")
    print("| --- " * 7 + "|")
    for name in arguments.rows or ROWS:
        if name == "alista" and not (DATA / "alista-matrix.mat").is_file():
            print(f"| {name} | skipped: set UNROLLED_VAMP_DATA |")
        else:
            print(measure(name, arguments.keep), flush=True)
