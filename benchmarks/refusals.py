"""Which given matrices state evolution refuses: random ones never should be, and others may.

python benchmarks/refusals.py [seeds]
"""

import sys
import warnings

import torch
from scipy import fft

import unrolled_vamp as uvamp

SPARSE, NOISE = uvamp.BernoulliGaussian(0.1), 2e-5
SIZES = (64, 200, 500)


def gaussian(rows, columns, seed, **options):
    return uvamp.IIDGaussian(rows, columns, seed=seed, **options).sample()


def vamp(A, prior=SPARSE, noise=NOISE, **options):
    return uvamp.VAMP(A, prior, noise, **options), prior


def with_likelihood(A, likelihood):
    return uvamp.GeneralizedVAMP(A, SPARSE, likelihood, depth=10), SPARSE


def alike_signals(n, seed):
    """Signals that differ little, so that their errors under one matrix do not average out."""
    x = SPARSE.sample(n, seed) + 0.01 * SPARSE.sample((8, n), seed + 1)
    return uvamp.VAMP(gaussian(3 * n // 10, n, seed), SPARSE, NOISE), x


def transform_rows(n, seed):
    rows = torch.randperm(n, generator=torch.Generator().manual_seed(seed))[: n // 2]
    return torch.tensor(fft.dct(torch.eye(n).numpy(), axis=0, norm="ortho"))[rows]


def thinned(n, seed, keep):
    """A Gaussian matrix with zeros where ``keep(row, column)``, both scaled to [0, 1], is false."""
    rows, columns = torch.linspace(0, 1, n // 2)[:, None], torch.linspace(0, 1, n)
    A = gaussian(n // 2, n, seed) * keep(rows, columns)
    return A / A.norm() * n**0.5


RANDOM = {
    "Gaussian": lambda n, s: vamp(gaussian(n // 2, n, s)),
    "signs": lambda n, s: vamp(gaussian(n // 2, n, s).sign() / n**0.5),
    "no noise": lambda n, s: vamp(gaussian(n // 2, n, s), noise=0.0, depth=20),
    "phase transition": lambda n, s: vamp(
        gaussian(n // 2, n, s), uvamp.BernoulliGaussian(0.3), 1e-6, depth=30
    ),
    "condition number 1e3": lambda n, s: vamp(uvamp.Haar(n // 2, n, 1e3).sample(s), depth=20),
    "condition number 1e6": lambda n, s: vamp(uvamp.Haar(n // 2, n, 1e6).sample(s), depth=20),
    "complex": lambda n, s: vamp(gaussian(n // 3, n, s, is_complex=True)),
    "AMP": lambda n, s: (uvamp.AMP(gaussian(n // 2, n, s), SPARSE, 15), SPARSE),
    "signals that are alike": alike_signals,
    "one bit": lambda n, s: with_likelihood(gaussian(2 * n, n, s), uvamp.Sign()),
    "three bits": lambda n, s: with_likelihood(gaussian(n, n, s), uvamp.Quantizer(3, 0.2)),
    "clipping": lambda n, s: with_likelihood(gaussian(n, n, s), uvamp.Clipping(0.2)),
}
STRUCTURED = {
    "rows of a DCT": lambda n, s: vamp(transform_rows(n, s)),
    "rows of the identity": lambda n, s: vamp(torch.eye(n)[: n // 2]),
    "correlated columns": lambda n, s: vamp(sum(map(gaussian(n // 2, n, s).roll, range(3)))),
    "banded": lambda n, s: vamp(thinned(n, s, lambda i, j: (i - j).abs() < 4 / n)),
    "one bit, uneven rows": lambda n, s: with_likelihood(
        gaussian(2 * n, n, s) * torch.logspace(0, -2, 2 * n)[:, None], uvamp.Sign()
    ),
}


def is_refused(net, signals):
    try:
        uvamp.state_evolution(net, signals, NOISE if net.noise_variance is None else None)
    except uvamp.OutsideTheory as error:
        return "simulation" in str(error)
    return False


if __name__ == "__main__":
    many = int(sys.argv[1]) if sys.argv[1:] else 30
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    print(f"Refusals at N = {SIZES}")
    for problems, count in ((RANDOM, many), (STRUCTURED, 3)):
        for name, make in problems.items():
            refused = [sum(is_refused(*make(n, seed)) for seed in range(count)) for n in SIZES]
            print(f"{name:24}", *(f"{each:4}" for each in refused), f" of {count}", flush=True)
