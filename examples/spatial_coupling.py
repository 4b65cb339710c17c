"""Spatial coupling: a wave of recovery crosses a signal too dense for AMP on a Gaussian matrix."""

import sys

import torch
from matplotlib.figure import Figure

import unrolled_vamp as uvamp

BLOCKS, COLUMNS, DEPTH = (6, 50, 10) if "--quick" in sys.argv else (12, 300, 130)
WIDTH, ROWS, NOISE = 3, COLUMNS // 2, 1e-6
prior, generator = uvamp.BernoulliGaussian(0.4), torch.Generator().manual_seed(0)

# Each block of columns lies under WIDTH blocks of rows. The first and the last rows see fewer
# unknowns than the others, so the two ends are recovered first, and then help their neighbours.
shifts = torch.arange(BLOCKS + WIDTH - 1)[:, None] - torch.arange(BLOCKS)
band = ((shifts >= 0) & (shifts < WIDTH)) / (WIDTH * ROWS)
variances = torch.kron(band, torch.ones(ROWS, COLUMNS))
A = variances.sqrt() * torch.randn(variances.shape, generator=generator)
x = prior.sample(A.shape[1], generator)
y = A @ x + NOISE**0.5 * torch.randn(len(A), generator=generator)


def by_block(errors):
    """(depth, N) to the NMSE in dB of each block."""
    return 10 * (errors.unflatten(1, (BLOCKS, COLUMNS)).mean(2) / prior.power()).log10()


net = uvamp.AMP(A, prior, DEPTH)
run = by_block(torch.stack([(each - x).square() for each in net.estimates(y)]))
prediction = uvamp.state_evolution(net, prior, NOISE)
gaussian = uvamp.state_evolution(net, prior, NOISE, uvamp.IIDGaussian(*A.shape))
print(f"M/N = {len(A) / A.shape[1]:.3f}. The last layer's worst block: {run[-1].max():.1f} dB")
print(f"Predicted: {prediction.nmse_db[-1]:.1f} dB; without coupling {gaussian.nmse_db[-1]:.1f} dB")

figure = Figure(figsize=(9, 3.6), layout="constrained")
axes = figure.subplots(1, 2, sharey=True)
panels = {"One run": run, "State evolution": by_block(prediction.entry_mse)}
for axis, (title, errors) in zip(axes, panels.items(), strict=True):
    extent = 0.5, DEPTH + 0.5, 0.5, BLOCKS + 0.5
    style = {"aspect": "auto", "origin": "lower", "interpolation": "nearest"}
    picture = axis.imshow(errors.T.numpy(), vmin=-60, vmax=0, extent=extent, **style)
    axis.set(xlabel="layer", title=title, yticks=range(2, BLOCKS + 1, 2))
axes[0].set(ylabel="block of x")
figure.colorbar(picture, ax=axes, label="NMSE (dB)")
figure.savefig("spatial-coupling.png", dpi=100)
