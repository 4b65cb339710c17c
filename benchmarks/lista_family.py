"""Untrained VAMP on the four problems of Neurally Augmented ALISTA (Behrens, Sauder, Jung 2021).

M = 250, unit columns, 50 non-zeros on average, 16 layers, 10,000 test signals. Each signal's
noise is scaled to its own measurements; VAMP is told only the average noise variance.
With --lista, this package's LISTA is trained for each problem too, for some minutes in all.
"""

import sys

import torch

import unrolled_vamp as uvamp
from unrolled_vamp.cli.console import print_table
from unrolled_vamp.evaluation.measured import nmse_db
from unrolled_vamp.theory.baselines import best_penalty

ROWS, NON_ZEROS, DEPTH, COUNT = 250, 50, 16, 10_000
# (N, SNR in dB): the NMSE of ALISTA and the best of NA-ALISTA, from the latter's authors.
PUBLISHED = {
    (500, 40): (-39.05, -42.01),
    (500, 20): (-21.06, -21.63),
    (1000, 40): (-33.51, -39.15),
    (2000, 40): (-24.57, -33.21),
}

results = []
for (columns, snr_db), (alista, na_alista) in PUBLISHED.items():
    A = uvamp.IIDGaussian(ROWS, columns).sample()
    operator = uvamp.Dense(A / A.norm(dim=0))
    prior, generator = (
        uvamp.BernoulliGaussian(NON_ZEROS / columns),
        torch.Generator().manual_seed(1),
    )
    x = prior.sample((COUNT, columns), generator)
    y = operator(x)
    y += y.std(1, keepdim=True) * 10 ** (-snr_db / 20) * torch.randn(y.shape, generator=generator)
    noise_variance = NON_ZEROS / ROWS * 10 ** (-snr_db / 10)
    penalty = best_penalty(uvamp.FISTA, operator, DEPTH, x[:32], y[:32])
    networks = {"FISTA": uvamp.FISTA(A / A.norm(dim=0), penalty, DEPTH)}
    if "--lista" in sys.argv:
        from unrolled_vamp.training.lista import train_lista

        networks["LISTA"] = train_lista(
            A / A.norm(dim=0), prior, noise_variance, DEPTH, progress=False
        )
    networks["VAMP"] = uvamp.VAMP(operator, prior, noise_variance, DEPTH)
    result = {"N": columns, "SNR": snr_db, "ALISTA": alista, "NA-ALISTA": na_alista}
    with torch.no_grad():
        for name, net in networks.items():
            result[name] = nmse_db(torch.cat([net(batch) for batch in y.split(250)]), x)
    results.append(result)
print_table({key: [result[key] for result in results] for key in results[0]}, "NMSE in dB")
