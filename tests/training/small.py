"""A problem that trains in a moment."""

import torch

import unrolled_vamp as uvamp
from unrolled_vamp.training import PriorData

PRIOR = uvamp.BernoulliGaussian(0.1)
DATA = PriorData(prior=PRIOR, noise_variance=1e-3, validation_size=200)


def network(depth=3, seed=0, **options):
    """VAMP that starts from a wrong prior and a wrong noise level."""
    matrix = uvamp.IIDGaussian(30, 50, seed=seed, is_complex=options.pop("is_complex", False))
    guess = uvamp.BernoulliGaussian(0.6, 0.2)
    return uvamp.VAMP(matrix, guess, 0.1, depth, **{"learn": True} | options)


def weights(net):
    return torch.cat([weight.detach().flatten() for weight in net.parameters()])
