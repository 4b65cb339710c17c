"""Choose the LASSO's penalty without data, and see where ℓ₁ recovery breaks down."""

import sys
import warnings

import torch
from matplotlib.figure import Figure

import unrolled_vamp as uvamp
from unrolled_vamp import theory

COLUMNS, COUNT, CELLS = (100, 4, 3) if "--quick" in sys.argv else (500, 20, 16)
prior, generator = uvamp.BernoulliGaussian(0.1), torch.Generator().manual_seed(0)
figure = Figure(figsize=(9, 3.6), layout="constrained")
risk, phases = figure.subplots(1, 2)

A = uvamp.IIDGaussian(COLUMNS // 2, COLUMNS).sample().float()
x = prior.sample((5 * COUNT, COLUMNS), generator)
y = x @ A.T + 0.1 * torch.randn(len(x), len(A), generator=generator)
penalties = torch.logspace(-1.5, 0, 2 * CELLS + 1).tolist()
predicted = [theory.lasso_risk(prior, 0.5, 0.01, penalty) for penalty in penalties]
measured = [(uvamp.LassoAMP(A, each, 100)(y) - x).square().mean() for each in penalties[::4]]
print(f"the best penalty is about {penalties[predicted.index(min(predicted))]:.2f}")
risk.loglog(penalties, predicted, "k", label="lasso_risk")
risk.loglog(penalties[::4], measured, "o", label=f"LassoAMP at N = {COLUMNS}")
risk.set(xlabel="penalty λ", ylabel="MSE")
risk.legend()

grid, recovered = ((torch.arange(CELLS) + 0.5) / CELLS).tolist(), []
for ratio in grid:
    rows = round(ratio * COLUMNS)
    shrinker = uvamp.SoftThreshold(theory.phase_transition(ratio).threshold)
    net = uvamp.AMP(uvamp.IIDGaussian(rows, COLUMNS), shrinker, depth=300, damping=0.9)
    x = torch.randn(CELLS, COUNT, COLUMNS, generator=generator)
    x *= torch.arange(COLUMNS) < rows * torch.tensor(grid)[:, None, None]
    with warnings.catch_warnings(action="ignore"):  # Above the line, AMP is meant to fail.
        errors = (net(net.operator(x)) - x).norm(dim=-1) / x.norm(dim=-1)
    recovered.append((errors < 0.01).float().mean(1))
mesh = phases.pcolormesh(grid, grid, torch.stack(recovered, 1), cmap="Blues")
figure.colorbar(mesh, label="share that AMP recovers")
ratios = torch.linspace(0.005, 1, 200).tolist()
phases.plot(ratios, [theory.phase_transition(each).sparsity for each in ratios], "C1")
phases.set(xlabel="M/N", ylabel="k/M", title="The line is phase_transition")
figure.savefig("lasso-design.png", dpi=100)
