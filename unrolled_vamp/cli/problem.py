"""The true signal and noise that a command assumes for a model."""

from unrolled_vamp.core.registry import build
from unrolled_vamp.networks.base import Network
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.priors.bernoulli_gaussian import BernoulliGaussian


def true_prior(net: Network, density: float | None, variance: float | None) -> Prior | None:
    """The prior that the options give, or the model was trained on, or an untrained one assumes."""
    data = (net.recipe or {}).get("data") or {}
    known = build(data.get("prior")) if data else getattr(net.layers[0], "denoiser", None)
    if density is None and variance is None:
        return known if isinstance(known, Prior) else None
    sparse = known if isinstance(known, BernoulliGaussian) else BernoulliGaussian()
    return BernoulliGaussian(
        float(sparse.density.detach()) if density is None else density,
        float(sparse.variance) if variance is None else variance,
    )


def true_noise_variance(net: Network, given: float | None) -> float | None:
    """The noise variance that is given, or the model was trained on, or else assumes."""
    trained = ((net.recipe or {}).get("data") or {}).get("noise_variance")
    known = (given, trained, net.noise_variance)
    return next((value for value in known if isinstance(value, int | float)), None)
