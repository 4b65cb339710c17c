"""VAMP under gains on scrambled Hadamard rows: as two functions, as a product, and as a class.

python benchmarks/matrix_free.py [log2 of N] [condition numbers ...]

Half of the rows are kept, a tenth of x is not zero, and the SNR is 40 dB. A and Aᴴ each count as
one product. Times are CPU seconds.
"""

import math
import statistics
import sys
import time

import torch

import unrolled_vamp as uvamp

PRIOR, NOISE, DEPTH = uvamp.BernoulliGaussian(0.1), 2e-5, 25


class GainsOnHadamard(uvamp.SpectralOperator):
    """The baseline: a class written for this one operator, with the exact solve."""

    isotropic = True

    def __init__(self, gains, rows):
        super().__init__(gains, rows.input_shape, rows.output_shape)
        self.hadamard = rows

    def analyze(self, x):
        return self.hadamard.analyze(x)

    def synthesize(self, coefficients):
        return self.hadamard.synthesize(coefficients)


def shuffled_gains(columns, condition_number):
    """Geometrically spaced gains with ‖A‖_F² = N. In sorted order they would not mix."""
    gains = torch.logspace(0, -math.log10(condition_number), columns // 2)
    order = torch.randperm(len(gains), generator=torch.Generator().manual_seed(0))
    return gains[order] * columns**0.5 / gains.norm()


def timed(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def curve(net, y, x, calls):
    """Each layer's NMSE in dB, and its number of products."""
    errors, counts = [], []
    calls.clear()
    for estimate in net.estimates(y):
        errors.append(10 * math.log10((estimate - x).square().sum() / x.square().sum()))
        counts.append(len(calls) - sum(counts))
    return errors, counts


@torch.no_grad()
def compare(columns, condition_number):
    gains, rows = shuffled_gains(columns, condition_number), uvamp.ScrambledHadamard(columns, 0.5)
    own, x, calls = GainsOnHadamard(gains, rows), PRIOR.sample(columns, 0), []
    y = uvamp.GaussianNoise(NOISE).sample(own(x), 1)
    free = uvamp.MatrixFree(
        lambda x: calls.append(1) or own.product(x),
        lambda y: calls.append(1) or own.adjoint_product(y),
        columns,
    )
    calls.clear()
    _, seconds = timed(free.singular_spectrum)
    print(f"\nN = {columns:,}, condition number {condition_number:g}")
    print(f"Lanczos, once: {len(calls)} products in {seconds:.1f} s")

    operators = own, uvamp.Diagonal(gains) @ rows, free
    by_class, by_product, by_functions = (uvamp.VAMP(A, PRIOR, NOISE, DEPTH) for A in operators)
    exact, _ = curve(by_class, y, x, calls)
    (found, counts), seconds = timed(curve, by_functions, y, x, calls)
    print(
        f"MatrixFree: {statistics.mean(counts):.1f} products a layer (at most {max(counts)}), "
        f"{seconds:.1f} s"
    )
    calls.clear()
    prediction, seconds = timed(uvamp.state_evolution, by_functions, PRIOR)
    print(f"Its state evolution and check: {len(calls)} products in {seconds:.1f} s")
    curves = {
        "MatrixFree": found,
        "exact solve": exact,
        "predicted by Lanczos": prediction.nmse_db.tolist(),
        "predicted exactly": uvamp.state_evolution(by_class, PRIOR).nmse_db.tolist(),
    }
    layers = range(5, DEPTH + 1, 5)
    print(f"{'NMSE in dB at layer':22}", *(f"{layer:7}" for layer in layers))
    for name, errors in curves.items():
        print(f"{name:22}", *(f"{errors[layer - 1]:7.2f}" for layer in layers))

    turns = [[timed(net, y)[1] for net in (by_class, by_product)] for _ in range(5)]
    baseline, product = map(statistics.median, zip(*turns, strict=True))
    print(f"Diagonal @ ScrambledHadamard: {product:.3f} s, the class: {baseline:.3f} s")


if __name__ == "__main__":
    size, *conditions = sys.argv[1:] or ["20"]
    for condition in conditions or ["100"]:
        compare(2 ** int(size), float(condition))
