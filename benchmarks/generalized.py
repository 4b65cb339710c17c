"""The figures of docs/likelihoods.md. NMSE is in dB."""

import torch
from torch.nn.functional import normalize

import unrolled_vamp as uvamp

SPARSE, DEPTH = uvamp.BernoulliGaussian(0.1), 30


def nmse_db(estimate, x):
    return float(20 * ((estimate - x).norm() / x.norm()).log10())


def compare(name, ensemble, likelihood, count, prior=SPARSE, scaled=lambda x: x):
    net = uvamp.GeneralizedVAMP(ensemble, prior, likelihood, DEPTH)
    dtype = torch.complex64 if ensemble.is_complex else torch.float32
    x = prior.sample((count, ensemble.columns), generator=1, dtype=dtype)
    z = net.operator(x)
    y = likelihood.sample(z, generator=2)
    # VAMP gets the best Gaussian model: y = offset + gain · z + noise that is uncorrelated with z.
    centred = y - y.mean()
    gain = (centred * z.conj()).sum() / z.abs().square().sum()
    noise = float((centred / gain - z).abs().square().mean())
    plain = uvamp.VAMP(net.operator, prior, noise, DEPTH)(centred / gain)
    estimates = scaled(likelihood.aligned(torch.stack(list(net.estimates(y))), x))
    predicted, x = uvamp.state_evolution(net, prior, matrix=ensemble).nmse_db, scaled(x)
    errors = (estimates - x).abs().square().sum(-1) / x.abs().square().sum(-1)
    gap = (10 * errors.median(1).values.log10() - predicted).abs().max()
    print(
        f"{name:14} {ensemble.rows}×{ensemble.columns}, {count} signals: "
        f"{nmse_db(estimates[-1], x):.2f}, predicted {predicted[-1]:.2f}, "
        f"VAMP {nmse_db(scaled(plain), x):.2f}; "
        f"the median is within {gap:.2f} of the prediction at every layer"
    )


def phase_retrieval(ratio, columns=256, matrices=10, count=20):
    """Complex Gaussian signals at 40 dB, under default settings."""
    rows, prior, errors, wrongly_trusted = round(ratio * columns), uvamp.Gaussian(), [], 0
    likelihood = uvamp.Magnitude(1e-4 * columns / rows)
    for seed in range(matrices):
        ensemble = uvamp.IIDGaussian(rows, columns, seed=seed, is_complex=True)
        net = uvamp.VAMP(ensemble, prior, likelihood=likelihood)
        x = prior.sample((count, columns), seed, torch.complex64)
        result = uvamp.assess(net, likelihood.sample(net.operator(x), seed))
        misses = likelihood.aligned(result.estimate, x) - x
        errors.append(20 * (misses.norm(dim=1) / x.norm(dim=1)).log10())
        wrongly_trusted += int((result.reliable & (errors[-1] > -12)).sum())
    errors = torch.cat(errors)
    print(
        f"M/N = {ratio}: {(errors < -25).sum()} of {len(errors)} reach -25 dB, "
        f"median {errors.median():.1f}; {wrongly_trusted} failures are called reliable"
    )


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    wide, tall = uvamp.IIDGaussian(1024, 2048), uvamp.IIDGaussian(2048, 1024)
    signs = uvamp.IIDGaussian(1000, 500), uvamp.Sign()
    compare("one bit", *signs, 2000, scaled=lambda x: normalize(x, dim=-1))
    compare("3 bits", wide, uvamp.Quantizer.for_variance(3, 0.2), 200)
    compare("5% outliers", wide, uvamp.Outliers(2e-4, 0.05, 2.0), 200)
    compare("clipping", wide, uvamp.Clipping(0.5, noise_variance=2e-4), 200)
    for name, likelihood, deviation in (
        ("logistic", uvamp.Logistic(), 3),
        ("counts, log", uvamp.Poisson(), 1.5),
        ("counts, linear", uvamp.Poisson("identity"), 10),
    ):
        compare(name, tall, likelihood, 100, uvamp.BernoulliGaussian(0.1, 20 * deviation**2))
    compare("real |z|", tall, uvamp.Magnitude(5e-5), 100, uvamp.Gaussian())
    coherent = uvamp.IIDGaussian(3072, 1024, is_complex=True)
    compare("complex |z|", coherent, uvamp.Magnitude(1e-4 / 3), 100, uvamp.Gaussian())

    for ratio in (2.0, 2.2, 2.4, 3.0, 4.0):
        phase_retrieval(ratio)

    A = uvamp.IIDGaussian(250, 500).sample()
    y = uvamp.GaussianNoise(2e-5).sample(SPARSE.sample((20, 500), 1, torch.float64) @ A.T, 2)
    general = uvamp.GeneralizedVAMP(A, SPARSE, uvamp.GaussianNoise(2e-5), DEPTH)(y)
    gap = (general - uvamp.VAMP(A, SPARSE, 2e-5, DEPTH)(y)).abs().max()
    print(f"Gaussian noise: within {gap:.0e} of VAMP")
