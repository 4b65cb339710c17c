"""Recover signs x from Y = (λ/N) x xᵀ + W with the symmetric recursion, and predict the overlap.

The noise W is never formed, so N = 200,000 takes seconds. Below λ = 1 nothing can be recovered.
"""

import sys

import torch
from matplotlib.figure import Figure

import unrolled_vamp as uvamp
from unrolled_vamp import theory

SIZE, DEPTH, START = 5_000 if "--quick" in sys.argv else 200_000, 15, 0.05

generator = torch.Generator().manual_seed(0)
x = torch.randn(SIZE, generator=generator, dtype=torch.float64).sign()
hint = START * x + START**0.5 * torch.randn(SIZE, generator=generator)

figure = Figure(figsize=(5.5, 3.6), layout="constrained")
axes = figure.add_subplot(xlabel="iteration", ylabel="overlap ⟨x tanh(u)⟩")
for strength in (0.9, 1.2, 1.5, 2.0):
    noise = uvamp.LazyGOE(SIZE)

    def multiply(m, strength=strength, noise=noise):
        return strength / SIZE * (m @ x) * x + noise(m)

    overlaps = theory.synchronization(strength, DEPTH)(multiply, hint).tanh() @ x / SIZE
    predicted = theory.synchronization_overlaps(strength, DEPTH, START)
    print(f"λ = {strength}: overlap {overlaps[-1]:.3f}, predicted {predicted[-1]:.3f}")
    (line,) = axes.plot(range(1, DEPTH + 1), predicted, label=f"λ = {strength}")
    axes.plot(range(1, DEPTH + 1), overlaps, ".", color=line.get_color())
axes.legend(title="line: prediction, dots: one run", ncols=2, fontsize="small", loc=(0.5, 0.09))
figure.savefig("z2-synchronization.png", dpi=100)
