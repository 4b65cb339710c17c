"""The network, and the true signal, noise and matrix, that a command's options describe."""

from collections.abc import Mapping
from typing import Any

from unrolled_vamp.core.errors import InputError
from unrolled_vamp.core.registry import build
from unrolled_vamp.core.tensors import as_tensor
from unrolled_vamp.io.arrays import read_matrix
from unrolled_vamp.io.checkpoint import load
from unrolled_vamp.networks.amp import AMP
from unrolled_vamp.networks.base import Network
from unrolled_vamp.networks.vamp import VAMP
from unrolled_vamp.operators.base import Operator
from unrolled_vamp.operators.random.ensembles import Haar, IIDGaussian
from unrolled_vamp.priors.base import Prior
from unrolled_vamp.priors.bernoulli_gaussian import BernoulliGaussian
from unrolled_vamp.theory.evolution.recursion import resolve_problem

# The default problem: that of Borgerding, Schniter and Rangan 2017, at an SNR of 40 dB.
_ROWS, _COLUMNS, _DENSITY, _NOISE_VARIANCE = 250, 500, 0.1, 2e-5


def load_network(model: str, device: str = "cpu", finds_noise: bool = False) -> Network:
    """A checkpoint's network. A prior is put into VAMP, with no matrix of its own."""
    saved = load(model, device)
    if isinstance(saved, Network):
        return saved
    return VAMP(None, saved, self_tuning=finds_noise).to(device).eval()


def load_estimator(model: str, device: str) -> Network:
    """As :func:`load_network`, but it refuses a detector, whose error is not an NMSE."""
    net = load_network(model, device)
    if hasattr(net, "llr"):
        raise InputError(f"{model} is a detector. Run: unrolled-vamp error-rate --model {model}")
    return net


def operator_of(net: Network, model: str, file: str | None, ensemble: Any = None) -> Operator:
    """The matrix in the file, or else the network's own, or else a draw from ``ensemble``."""
    if file is None and net.operator is None and ensemble is None:
        raise InputError(
            f"{model} has no matrix of its own. Give one with --matrix, or pass any operator to "
            "the model in Python."
        )
    return net.operator_for(read_matrix(file) if file else net.operator or ensemble)


def trained_on(net: Network, key: str) -> Any:
    """An entry of the data section of the recipe that trained the network, or None."""
    return build(((net.recipe or {}).get("data") or {}).get(key))


def true_prior(net: Network, density: float | None, variance: float | None) -> Prior | None:
    """The prior of the true signals, or None if it is not known.

    The options come first. Without them it is the prior that the network was trained on or, for an
    untrained network, the one that it assumes.
    """
    is_trained = (net.recipe or {}).get("data")
    known = trained_on(net, "prior") if is_trained else getattr(net.layers[0], "denoiser", None)
    if density is None and variance is None:
        return known if isinstance(known, Prior) else None
    sparse = known if isinstance(known, BernoulliGaussian) else BernoulliGaussian()
    return BernoulliGaussian(
        _or(density, float(sparse.density.detach())), _or(variance, float(sparse.variance))
    )


def true_noise_variance(net: Network, given: float | None) -> float | None:
    """The given noise variance, or else the one that the network was trained on or assumes."""
    known = (given, trained_on(net, "noise_variance"), net.noise_variance)
    return next((value for value in known if isinstance(value, int | float)), None)


def network_to_study(options: Mapping[str, Any], default_depth: int) -> Network:
    """The options' model or, without one, classical AMP or VAMP for the true prior and noise."""
    if options["model"] is not None:
        if any(options[name] is not None for name in ("algorithm", "depth", "damping")):
            raise InputError("--algorithm, --depth and --damping do not apply to a model.")
        return load_estimator(options["model"], options["device"])
    prior = BernoulliGaussian(_or(options["density"], _DENSITY), _or(options["variance"], 1.0))
    depth, damping = _or(options["depth"], default_depth), options["damping"]
    if options["algorithm"] == "amp":
        return AMP(None, prior, depth, damping=damping).to(options["device"])
    noise = _or(options["noise_variance"], _NOISE_VARIANCE)
    return VAMP(None, prior, noise, depth, damping=_or(damping, 1.0)).to(options["device"])


def problem_to_study(net: Network, options: Mapping[str, Any]) -> tuple[Prior, Any, Any]:
    """The true prior, noise variance and matrix, in the order that state evolution takes them."""
    model, file, noise = options["model"], options["matrix"], options["noise_variance"]
    if (prior := true_prior(net, options["density"], options["variance"])) is None:
        raise InputError(f"{model} was not trained on a prior. Give --signals or --density.")
    matrix = net.operator or trained_on(net, "matrix")
    rows, columns, condition_number = (
        options[name] for name in ("rows", "columns", "condition_number")
    )
    is_random = (rows, columns, condition_number) != (None, None, None)
    if file is not None and is_random:
        raise InputError("Give --matrix, or --rows, --columns and --condition-number, not both.")
    if file is not None:
        matrix = as_tensor(read_matrix(file)).to(options["device"])
    elif is_random or matrix is None:
        matrix = random_matrix(
            _or(condition_number, getattr(matrix, "condition_number", None)),
            getattr(matrix, "is_complex", False),
            _or(rows, getattr(matrix, "rows", _ROWS)),
            _or(columns, getattr(matrix, "columns", _COLUMNS)),
        )
    noise = true_noise_variance(net, noise) if model else _or(noise, _NOISE_VARIANCE)
    return prior, *resolve_problem(net, noise, matrix)


def random_matrix(
    condition_number: float | None, is_complex: bool, rows: int, columns: int
) -> IIDGaussian | Haar:
    """The ensemble with this condition number, or with independent entries if there is none."""
    if condition_number is None:
        return IIDGaussian(rows, columns, is_complex=is_complex)
    return Haar(rows, columns, condition_number, is_complex=is_complex)


def _or(value: Any, default: Any) -> Any:
    """The value if it was given. Unlike ``or``, this keeps a 0."""
    return default if value is None else value
