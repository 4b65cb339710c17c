"""The parts of the one layer, in every pair: each combination works or is refused."""

import itertools
import random

import pytest
import torch

import unrolled_vamp as uvamp
from tests.problems import error_db

ROWS, COLUMNS, NOISE, DEPTH = 384, 512, 1e-4, 6


def gaussian(is_complex):
    return uvamp.IIDGaussian(ROWS, COLUMNS, is_complex=is_complex).sample()


def kernel():
    return torch.randn(COLUMNS, generator=torch.Generator().manual_seed(0)) / COLUMNS**0.5


CHOICES = {
    "operator": {
        "dense": lambda c: uvamp.Dense(gaussian(c)),
        "uneven": lambda c: uvamp.Dense(gaussian(c) * torch.linspace(0.6, 1.4, COLUMNS)),
        "scrambled": lambda c: uvamp.ScrambledDCT(COLUMNS, 0.75),
        "fourier": lambda c: uvamp.MaskedFourier(uvamp.patterns.random_mask(COLUMNS, 0.75), not c),
        "convolution": lambda c: uvamp.Convolution(kernel(), COLUMNS),
        "mask": lambda c: uvamp.Mask(uvamp.patterns.random_mask(COLUMNS, 0.9)),
        "sparse": lambda c: uvamp.Sparse(
            (gaussian(c) * (gaussian(c).real.abs() > 0.06)).to_sparse()
        ),
        "multiple": lambda c: uvamp.MultipleVectors(uvamp.IIDGaussian(192, 256, is_complex=c), 2),
    },
    "denoiser": {
        "sparse": uvamp.BernoulliGaussian,
        "mixture": lambda: uvamp.GaussianMixture([0.9, 0.05, 0.05], [0, 0, 0], [0, 0.5, 1.5]),
        "shrinker": lambda: uvamp.SoftThreshold(1.4),
        "wavelet": lambda: uvamp.WaveletShrinkage(levels=1),
        "joint": uvamp.JointlySparse,
    },
    "likelihood": {
        "none": lambda: None,
        "outliers": lambda: uvamp.Outliers(NOISE, 0.05, 1.0),
        "quantizer": lambda: uvamp.Quantizer(4, 0.12, NOISE),
        "clipping": lambda: uvamp.Clipping(0.6, noise_variance=NOISE),
    },
    "self_tuning": {False: None, True: None},
    "damping": {1.0: None, 0.7: None},
    "is_complex": {False: None, True: None},
}


# These likelihoods need more rows and a stronger z, so they get an operator of their own.
PARTS = CHOICES | {
    "operator": CHOICES["operator"]
    | {"tall": lambda c: uvamp.Dense(12 * uvamp.IIDGaussian(1024, 256, is_complex=c).sample())},
    "likelihood": CHOICES["likelihood"]
    | {
        "odds": uvamp.Logistic,
        "counts": uvamp.Poisson,
        "magnitude": lambda: uvamp.Magnitude(NOISE),
    },
}
TALL = [
    dict(zip(CHOICES, ("tall", *rest), strict=True))
    for rest in (
        ("mixture", "odds", True, 0.7, False),
        ("shrinker", "odds", False, 1.0, True),
        ("sparse", "counts", True, 0.7, False),
        ("mixture", "magnitude", False, 0.7, False),
    )
]


def refusal(choice):
    if choice["denoiser"] == "joint" and choice["operator"] != "multiple":
        return "JointlySparse"
    if choice["self_tuning"] and choice["denoiser"] in ("shrinker", "wavelet"):
        return "Self-tuning"
    return None


def pairwise():
    """Combinations that hold every pair of choices, in one that makes sense if any does."""
    every = [dict(zip(CHOICES, c, strict=True)) for c in itertools.product(*CHOICES.values())]
    random.Random(0).shuffle(every)
    chosen, seen = [], set()
    for pool in ([c for c in every if not refusal(c)], every):
        pairs = [set(itertools.combinations(c.items(), 2)) for c in pool]
        while (best := max(range(len(pool)), key=lambda k: len(pairs[k] - seen))) >= 0:
            if not pairs[best] - seen:
                break
            chosen.append(pool[best])
            seen |= pairs[best]
    return chosen


@pytest.mark.filterwarnings("ignore:.*(diverged|Conjugate)")
@pytest.mark.parametrize("choice", pairwise() + TALL, ids=lambda c: "-".join(map(str, c.values())))
def test_a_combination_works_or_is_refused(choice, tmp_path):
    is_complex = choice["is_complex"]
    operator = PARTS["operator"][choice["operator"]](is_complex)
    denoiser, likelihood = (PARTS[part][choice[part]]() for part in ("denoiser", "likelihood"))
    options = {name: choice[name] for name in ("self_tuning", "damping")}
    options["finds_noise"] = choice["self_tuning"]

    def build():
        return uvamp.VAMP(
            operator, denoiser, NOISE, DEPTH, likelihood=likelihood, learn=True, **options
        )

    if reason := refusal(choice):
        with pytest.raises(uvamp.InputError, match=reason):
            build()
        return
    net = build()
    prior = denoiser if choice["denoiser"] == "joint" else uvamp.BernoulliGaussian()
    x = prior.sample((32, *operator.input_shape), 1, torch.cfloat if is_complex else torch.float)
    y = (likelihood or uvamp.GaussianNoise(NOISE)).sample(operator(x), 2).contiguous()

    leaf = y[:2].clone().requires_grad_()
    estimate = net(leaf)
    weights = [weight for weight in net.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(
        (estimate - x[:2]).abs().square().sum(), weights, allow_unused=True
    )
    used = [gradient for gradient in gradients if gradient is not None]
    assert all(gradient.isfinite().all() for gradient in used) and any(map(torch.any, used))

    uvamp.save(net, tmp_path / "net.safetensors")
    checked = uvamp.assess(uvamp.load(tmp_path / "net.safetensors"), y)
    with torch.no_grad():
        estimates = net.trace(y).estimates
    assert torch.equal(checked.estimate, estimates[-1]) and checked.variance.shape == x.shape
    estimates = estimates.flatten(2)
    estimates = likelihood.aligned(estimates, x.flatten(1)) if likelihood else estimates
    errors = error_db(estimates, x.flatten(1))
    assert not (checked.reliable & (errors[-1] > -10)).any()
    # Under a mask, a spike and an outlier look alike.
    if choice["denoiser"] != "wavelet" and choice["operator"] != "mask":
        assert errors[-1].median() < -5

    try:
        with torch.no_grad():
            predicted = uvamp.state_evolution(net, prior, is_complex=is_complex).nmse_db
    except uvamp.OutsideTheory as error:
        is_structured = choice["operator"] in ("fourier", "convolution", "mask")
        assert is_structured or (choice["operator"], choice["denoiser"]) == ("uneven", "wavelet")
        assert any(cause in str(error) for cause in ("does not mix", "real x"))
    else:
        assert (predicted - errors.median(1).values).abs().max() < 1.5
