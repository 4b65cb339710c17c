"""Which columns carry an effect, when neighbouring columns are nearly equal, as genotypes are."""

import sys

import numpy as np
from matplotlib.figure import Figure

import unrolled_vamp as uvamp

ROWS, COLUMNS = (100, 30) if "--quick" in sys.argv else (400, 300)
rng = np.random.default_rng(0)
X = rng.random((ROWS, COLUMNS)) < 0.3
for column, rate in enumerate(rng.choice([0.01, 0.03, 0.4], COLUMNS - 1, p=[0.5, 0.4, 0.1]), 1):
    X[:, column] = np.where(rng.random(ROWS) < rate, X[:, column], X[:, column - 1])
effects = np.linspace(0, COLUMNS, 5, dtype=int)[1:-1]
y = X[:, effects] @ [2.0, -1.2, 0.8] + rng.standard_normal(ROWS)

model = uvamp.VAMPRegressor().fit(X, y)
print(model.reason_)

figure = Figure(figsize=(7, 2.8), layout="constrained")
axes = figure.add_subplot(xlabel="column", ylabel="probability of an effect", ylim=(-0.04, 1.08))
axes.plot(model.inclusion_, ".", color="0.7", markersize=3)
for members in model.credible_sets_:
    axes.plot(members, model.inclusion_[members], "o", markersize=4, label=f"set of {len(members)}")
axes.plot(effects, model.inclusion_[effects], "ko", fillstyle="none", markersize=10, label="true")
figure.legend(loc="outside right upper", fontsize="small")
figure.savefig("inclusions.png", dpi=100)
