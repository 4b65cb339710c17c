"""The figures of docs/generalized.md: NMSE in dB after 30 layers, at density 0.1."""

import torch
from torch.nn.functional import normalize

import unrolled_vamp as uvamp

PRIOR, DEPTH = uvamp.BernoulliGaussian(0.1), 30


def nmse_db(estimate, x):
    return float(20 * ((estimate - x).norm() / x.norm()).log10())


def compare(name, rows, columns, likelihood, count, scaled=lambda x: x):
    ensemble = uvamp.IIDGaussian(rows, columns)
    net = uvamp.GeneralizedVAMP(ensemble, PRIOR, likelihood, DEPTH)
    x = PRIOR.sample((count, columns), generator=1)
    z = net.operator(x)
    y = likelihood.sample(z, generator=2)
    # VAMP gets the best Gaussian model: y = gain · z + noise that is uncorrelated with z.
    gain = (y * z).sum() / z.square().sum()
    plain = uvamp.VAMP(net.operator, PRIOR, float((y / gain - z).square().mean()), DEPTH)(y / gain)
    estimates = net.trace(y).estimates
    predicted = uvamp.state_evolution(net, PRIOR, matrix=ensemble).nmse_db
    errors = (scaled(estimates) - scaled(x)).square().sum(-1) / scaled(x).square().sum(-1)
    gap = (10 * errors.median(1).values.log10() - predicted).abs().max()
    measured, gaussian = (nmse_db(scaled(found), scaled(x)) for found in (estimates[-1], plain))
    print(
        f"{name:12} {rows}×{columns}, {count} signals: {measured:.2f}, "
        f"predicted {predicted[-1]:.2f}, VAMP {gaussian:.2f}; "
        f"the median is within {gap:.2f} of the prediction at every layer"
    )


if __name__ == "__main__":
    compare("one bit", 1000, 500, uvamp.Sign(), 2000, lambda x: normalize(x, dim=-1))
    compare("3 bits", 1024, 2048, uvamp.Quantizer.for_variance(3, 0.2), 200)
    compare("5% outliers", 1024, 2048, uvamp.Outliers(2e-4, 0.05, 2.0), 200)
    compare("clipping", 1024, 2048, uvamp.Clipping(0.5, noise_variance=2e-4), 200)

    A = uvamp.IIDGaussian(250, 500).sample()
    y = uvamp.GaussianNoise(2e-5).sample(PRIOR.sample((20, 500), 1, torch.float64) @ A.T, 2)
    general = uvamp.GeneralizedVAMP(A, PRIOR, uvamp.GaussianNoise(2e-5), DEPTH)(y)
    gap = (general - uvamp.VAMP(A, PRIOR, 2e-5, DEPTH)(y)).abs().max()
    print(f"Gaussian noise: within {gap:.0e} of VAMP")
