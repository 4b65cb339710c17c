"""Predict damped VAMP, which takes the covariance of the errors across layers, and check it."""

import sys

from matplotlib.figure import Figure

import unrolled_vamp as uvamp
from unrolled_vamp import theory

SIZE, DEPTH = (2**12, 4) if "--quick" in sys.argv else (2**18, 16)
prior, ensemble = uvamp.BernoulliGaussian(0.1), uvamp.Haar(250, 500, condition_number=100)

figure = Figure(figsize=(9, 3.6), layout="constrained")
curves, picture = figure.subplots(1, 2)
layers = range(1, DEPTH + 1)
for damping in (1.0, 0.8, 0.6):
    net = uvamp.VAMP(None, prior, 2e-5, DEPTH, damping=damping)
    prediction = uvamp.state_evolution(net, prior, matrix=ensemble)
    run_db = 10 * (theory.simulate(net, prior, matrix=ensemble, size=SIZE)[0] / 0.1).log10()
    gap, depth = (run_db - prediction.nmse_db).abs().max(), prediction.stopping_depth(1e-4)
    print(f"damping {damping}: largest gap {gap:.2f} dB; the stopping rule fires at layer {depth}")
    (line,) = curves.plot(layers, prediction.nmse_db, label=f"damping {damping}")
    curves.plot(layers, run_db, ".", color=line.get_color())
curves.set(xlabel="layer", ylabel="NMSE (dB)", title="Lines: prediction. Dots: one run")
curves.legend()

deviations, edges = prediction.mse.sqrt(), (0.5, DEPTH + 0.5)
correlation = prediction.error_covariance / deviations / deviations[:, None]
figure.colorbar(picture.imshow(correlation, vmin=0, origin="lower", extent=edges * 2))
picture.set(xlabel="layer", ylabel="layer", title="Correlation of x̂ − x at damping 0.6")
figure.savefig("damped-prediction.png", dpi=100)
