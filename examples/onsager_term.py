"""What the Onsager term is for: it makes one matrix behave as a new one at each step would."""

import sys

from matplotlib.figure import Figure

import unrolled_vamp as uvamp

COLUMNS, COUNT = (200, 10) if "--quick" in sys.argv else (2000, 100)
prior = uvamp.BernoulliGaussian(0.1)
net = uvamp.AMP(uvamp.IIDGaussian(COLUMNS // 2, COLUMNS), prior, depth=14)
names = {
    "no Onsager term": "no-onsager",
    "no Onsager term, fresh matrices": "no-onsager-fresh",
    "ISTA": "ista",
    "FISTA": "fista",
}
result = uvamp.evaluate(net, prior, 2e-5, baselines=names, count=COUNT)

figure = Figure(figsize=(5.5, 3.6), layout="constrained")
axes, layers = figure.add_subplot(xlabel="iteration", ylabel="NMSE (dB)"), range(1, net.depth + 1)
axes.plot(layers, result.predicted_nmse_db, "k", label="state evolution")
for name, errors in ({"AMP": result.nmse_db} | result.baselines_db).items():
    print(f"{name}: {errors[-1]:.1f} dB")
    axes.plot(layers, errors, "o" if name == "AMP" else "x", label=name)
axes.legend(fontsize="small")
figure.savefig("onsager-term.png", dpi=100)
