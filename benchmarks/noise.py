"""What gaps, outliers and uneven noise cost ``reconstruct``: python benchmarks/noise.py"""

import time

import numpy as np
import torch

import unrolled_vamp as uvamp

ROWS, COLUMNS, COUNT, DENSITY, DEVIATION = 128, 256, 100, 0.08, 0.01


def row(name, A, x, y, true_weights):
    """The median NMSE and the time by default, and the NMSE when told the weights and when not."""
    start = time.process_time()
    found = uvamp.reconstruct(A, y)
    seconds = time.process_time() - start
    told = uvamp.reconstruct(A, y, weights=true_weights)
    net = uvamp.VAMP(A, uvamp.BernoulliGaussian(), depth=40, self_tuning=True)
    estimates = found.estimate, told.estimate, net(np.nan_to_num(y)).detach()
    errors = [((each - x).square().sum(1) / x.square().sum(1)).median() for each in estimates]
    decibels = " | ".join(f"{10 * error.log10():.1f}" for error in errors)
    print(f"| {name} | {decibels} | {int(found.reliable.sum())} | {seconds:.2f} |", flush=True)


def main():
    rng, shape = np.random.default_rng(11), (COUNT, ROWS)
    A = rng.normal(size=(ROWS, COLUMNS)) / ROWS**0.5
    x = rng.normal(size=(COUNT, COLUMNS)) * (rng.random((COUNT, COLUMNS)) < DENSITY)
    z, noise, x = x @ A.T, DEVIATION * rng.normal(size=shape), torch.from_numpy(x)
    uvamp.reconstruct(A, z[0])  # The first call pays for the imports.
    print("| measurements | default | told the weights | no weights | reliable | CPU seconds |")
    print("| --- " * 6 + "|")
    row("clean", A, x, z + noise, 1)
    is_kept = rng.random(shape) > 0.1
    for name, kept in ("the same in all", is_kept[0]), ("each signal's own", is_kept):
        row(f"10% missing, {name}", A, x, np.where(kept, z + noise, np.nan), kept)
    for share in (0.02, 0.15):
        is_hit = rng.random(shape) < share
        y = z + noise + is_hit * 3 * z.std() * rng.normal(size=shape)
        row(f"{share:.0%} outliers, 10 dB above the signal", A, x, y, ~is_hit)
    gains = 10 ** rng.uniform(0, 1.5, ROWS)
    row("sensors' noise spread over 30 dB", A, x, z + gains * noise, gains**-2)


if __name__ == "__main__":
    main()
