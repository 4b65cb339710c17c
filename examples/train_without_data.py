"""Train six shrinkers on state evolution alone, and compare them with the posterior mean."""

import sys

import torch
from matplotlib.figure import Figure

import unrolled_vamp as uvamp
from unrolled_vamp import theory
from unrolled_vamp.training import fit_state_evolution

STEPS, SIZE = (5, 2**10) if "--quick" in sys.argv else (150, 2**16)
prior, ensemble = uvamp.BernoulliGaussian(0.1), uvamp.Haar(250, 500, condition_number=100)
shrinker = uvamp.PiecewiseLinear(knots=[1.5, 2.5, 3.5, 4.5], slopes=[0.02, 0.5, 2, 1.5, 1])
net = uvamp.VAMP(None, shrinker, 2e-5, depth=6, learn=True)
run = fit_state_evolution(net, prior, 2e-5, ensemble, steps=STEPS, progress=False)
net.requires_grad_(False)

bayes = uvamp.state_evolution(uvamp.VAMP(None, prior, 2e-5, depth=6), prior, matrix=ensemble)
mse = theory.simulate(net, prior, matrix=ensemble, size=SIZE, trials=10).mean(0)
print(f"predicted: {run.untrained_nmse_db[-1]:.2f} dB before and {run.nmse_db[-1]:.2f} dB after")
print(
    f"simulated: {10 * (mse[-1] / 0.1).log10():.2f} dB; Bayes-optimal: {bayes.nmse_db[-1]:.2f} dB"
)

figure = Figure(figsize=(5.5, 3.6), layout="constrained")
axes = figure.add_subplot(xlabel="r / √τ", ylabel="g(r) / √τ")
learned, sizes = uvamp.state_evolution(net, prior, matrix=ensemble), torch.linspace(0, 6, 200)
for layer in (0, 5):
    true, assumed = learned.true_variances[[layer]], learned.assumed_variances[[layer]]
    r = sizes * true.sqrt()
    shrunk = net.layers[layer].denoiser(uvamp.Message(r, assumed)).value
    (line,) = axes.plot(sizes, shrunk / true.sqrt(), label=f"layer {layer + 1}, learned")
    best = prior(uvamp.Message(r, true)).value / true.sqrt()
    axes.plot(sizes, best, ":", color=line.get_color(), label="its posterior mean")
axes.legend()
figure.savefig("learned-shrinkers.png", dpi=100)
