"""How far does one run stray from state evolution? The 95% band at three sizes, and the rate."""

import sys

from matplotlib.figure import Figure

import unrolled_vamp as uvamp
from unrolled_vamp import theory

SIZES, TRIALS = ((256, 1024), 40) if "--quick" in sys.argv else ((512, 2048, 8192), 400)
prior = uvamp.BernoulliGaussian(0.1)
net = uvamp.VAMP(uvamp.IIDGaussian(250, 500), prior, 2e-5, depth=8)
study = theory.concentration_study(net, prior, sizes=SIZES, trials=TRIALS)
print("slopes:", *(f"{slope:.2f}" for slope in study.slope.value))
print(f"N for 95% of runs within 20%: {study.size_for(0.2, relative=True)[-1]:.0f} at the end")

figure = Figure(figsize=(5.5, 3.6), layout="constrained")
axes, layers = figure.add_subplot(xlabel="layer", ylabel="NMSE (dB)"), range(1, net.depth + 1)
for size, losses in zip(study.sizes, study.losses, strict=True):
    low, high = (10 * (losses.quantile(share, 0) / 0.1).log10() for share in (0.025, 0.975))
    axes.fill_between(layers, low, high, alpha=0.4, label=f"95% of runs at N = {size}")
axes.plot(layers, 10 * (study.predicted / 0.1).log10(), "k", label="state evolution")
axes.legend()
figure.savefig("finite-size-bands.png", dpi=100)
