"""Small seeded problems for the tests."""

import torch

import unrolled_vamp as uvamp

SPARSE = uvamp.BernoulliGaussian(0.1, 1.0)
NOISE = 2e-5


def draw(ensemble, count=3, noise_variance=NOISE, prior=SPARSE, seed=1):
    """(A, x, y) in double precision."""
    A = ensemble.sample() if hasattr(ensemble, "sample") else ensemble
    generator = torch.Generator().manual_seed(seed)
    x = prior.sample((count, A.shape[1]), generator, A.dtype)
    noise = torch.randn(count, len(A), generator=generator, dtype=x.dtype)
    return A, x, x @ A.T.to(x.dtype) + noise_variance**0.5 * noise


def error_db(estimate, x):
    """Each signal's NMSE."""
    return 10 * ((estimate - x).abs().square().sum(-1) / x.abs().square().sum(-1)).log10()


def perturb(net, size=0.1):
    """Move every learnable weight, as training would."""
    generator = torch.Generator().manual_seed(2)
    with torch.no_grad():
        for weight in net.parameters():
            if weight.requires_grad:
                weight += size * torch.randn(weight.shape, generator=generator).to(weight)
    return net
