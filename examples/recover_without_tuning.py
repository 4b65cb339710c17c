"""Recover signals from A and y alone, and see which answers to trust.

The signals grow denser until no method can recover them. The verdict changes where the error does.
"""

import sys

import torch

import unrolled_vamp as uvamp

rows, columns = (100, 200) if "--quick" in sys.argv else (500, 1000)
densities = (0.05, 0.1, 0.2, 0.5, 0.7)

generator = torch.Generator().manual_seed(0)
A = torch.rand(rows, columns, generator=generator) < 0.5  # a matrix on which AMP diverges
x = torch.stack([uvamp.BernoulliGaussian(rho).sample(columns, generator) for rho in densities])
y = x @ A.float().T + 0.02 * torch.randn(len(x), rows, generator=generator)

result = uvamp.reconstruct(A, y)

measured = 10 * ((result.estimate - x).square().sum(1) / x.square().sum(1)).log10()
predicted = 10 * result.predicted_nmse.log10()
print("density  measured dB  predicted dB  verdict")
for row in zip(densities, measured, predicted, result.reason, strict=True):
    print("{:7} {:12.1f} {:13.1f}  {}".format(*row))
print(result)
