"""The network, and the true signal, noise and matrix, that a command's options describe."""

from typing import Any, NamedTuple

from unrolled_vamp.cli.options import usable_device
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.registry import build
from unrolled_vamp.core.tensors import as_tensor
from unrolled_vamp.io.arrays import read_matrix
from unrolled_vamp.io.checkpoint import load
from unrolled_vamp.networks.amp import AMP
from unrolled_vamp.networks.base import Network
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.operators.random.ensembles import Haar, IIDGaussian
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.priors.bernoulli_gaussian import BernoulliGaussian
from unrolled_vamp.theory.evolution.recursion import resolve_problem


def load_network(model: str, device: Any = "cpu", finds_noise: bool = False) -> Network:
    """A checkpoint's network. For a prior, that is VAMP with no matrix of its own."""
    saved = load(model, device)
    if isinstance(saved, Network):
        return saved
    return VAMP(None, saved, self_tuning=finds_noise).to(device).eval()


def load_model(model: str, device: str) -> Network:
    """A checkpoint whose error is an NMSE."""
    net = load_network(model, usable_device(device))
    if hasattr(net, "llr"):
        raise InputError(f"{model} is a detector. Run: unrolled-vamp error-rate --model {model}")
    return net


def trained_on(net: Network, key: str) -> Any:
    """An entry of the data section of the recipe that trained the network, or None."""
    return build(((net.recipe or {}).get("data") or {}).get(key))


def true_prior(net: Network, density: float | None, variance: float | None) -> Prior | None:
    """The prior that the options give, or the model was trained on, or an untrained one assumes."""
    trained = (net.recipe or {}).get("data")
    known = trained_on(net, "prior") if trained else getattr(net.layers[0], "denoiser", None)
    if density is None and variance is None:
        return known if isinstance(known, Prior) else None
    sparse = known if isinstance(known, BernoulliGaussian) else BernoulliGaussian()
    return BernoulliGaussian(
        _or(density, float(sparse.density.detach())), _or(variance, float(sparse.variance))
    )


def true_noise_variance(net: Network, given: float | None) -> float | None:
    """The noise variance that is given, or the model was trained on, or else assumes."""
    known = (given, trained_on(net, "noise_variance"), net.noise_variance)
    return next((value for value in known if isinstance(value, int | float)), None)


class Setting(NamedTuple):
    """The first four arguments of ``state_evolution``."""

    net: Network
    prior: Prior
    noise_variance: Any
    matrix: Any


class Classical(NamedTuple):
    """The options that describe a classical network, each None where it was not given."""

    algorithm: str | None
    depth: int | None
    damping: float | None

    def network(self, prior: Prior, noise_variance: float, default_depth: int) -> Network:
        """AMP or VAMP, told the true prior and noise."""
        depth, damping = _or(self.depth, default_depth), _or(self.damping, 1.0)
        if self.algorithm == "amp":
            return AMP(None, prior, depth, damping=damping)
        return VAMP(None, prior, noise_variance, depth, damping=damping)


def setting(
    model: str | None,
    classical: Classical,
    signal: tuple[float | None, float | None, float | None],
    file: str | None,
    random: tuple[int | None, int | None, float | None],
    device: str,
    default_depth: int,
) -> Setting:
    """What ``predict`` and ``concentration`` study: by default, VAMP on the standard problem.

    ``signal`` is (density, variance, noise variance) and ``random`` (M, N, condition number).
    """
    density, variance, noise_variance = signal
    if model is None:
        assumed = BernoulliGaussian(_or(density, 0.1), _or(variance, 1.0))
        noise_variance = _or(noise_variance, 2e-5)
        net = classical.network(assumed, noise_variance, default_depth).to(usable_device(device))
    elif any(option is not None for option in classical):
        raise InputError("--algorithm, --depth and --damping do not apply to a model.")
    else:
        net = load_model(model, device)
    prior = true_prior(net, density, variance)
    if prior is None:
        raise InputError(f"{model} was not trained on a prior. Give --signals or --density.")

    matrix = net.operator or trained_on(net, "matrix")
    rows, columns, condition_number = random
    is_random = any(option is not None for option in random)
    if file is not None and is_random:
        raise InputError("Give --matrix, or --rows, --columns and --condition-number, not both.")
    if file is not None:
        matrix = as_tensor(read_matrix(file)).to(device)
    elif is_random or matrix is None:
        own = (250, 500) if matrix is None else (matrix.rows, matrix.columns)
        shape, is_complex = (_or(rows, own[0]), _or(columns, own[1])), matrix and matrix.is_complex
        condition_number = _or(condition_number, getattr(matrix, "condition_number", None))
        matrix = random_matrix(condition_number, bool(is_complex), *shape)
    return Setting(
        net, prior, *resolve_problem(net, true_noise_variance(net, noise_variance), matrix)
    )


def random_matrix(
    condition_number: float | None, is_complex: bool, rows: int, columns: int
) -> IIDGaussian | Haar:
    """The ensemble with this condition number, or with independent entries if there is none."""
    if condition_number is None:
        return IIDGaussian(rows, columns, is_complex=is_complex)
    return Haar(rows, columns, condition_number, is_complex=is_complex)


def _or(value: Any, default: Any) -> Any:
    return default if value is None else value
