"""CPU seconds of the operators for scanners and cameras, and of `Sparse` beside SciPy.

OMP_NUM_THREADS=1 python benchmarks/instruments.py
"""

import resource
import time
import timeit

import numpy as np
import scipy.sparse
import torch

import unrolled_vamp as uvamp
from unrolled_vamp.operators.transforms import patterns


def milliseconds(function, *arguments):
    timer = timeit.Timer(lambda: function(*arguments), timer=time.process_time)
    return f"{1e3 * min(timer.repeat(5, 1)):.1f}"


def products():
    print("| operator | A x, ms | Aᴴ y, ms | peak memory so far, GB |\n| --- | --- | --- | --- |")
    maps, mask = torch.randn(8, 256, 256, dtype=torch.cfloat), patterns.random_mask((256, 256), 0.2)
    for name, make in {
        "8 coils, 256×256": lambda: uvamp.MultiCoil(maps, mask),
        "blur, 512×512": lambda: uvamp.Blur(patterns.gaussian_kernel(1.6), (512, 512)),
        "720 views, 512×512": lambda: uvamp.Radon((512, 512), np.arange(720) / 4),
    }.items():
        operator = make()
        x = torch.randn(operator.input_shape)
        times = milliseconds(operator, x), milliseconds(operator.adjoint, operator(x))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"| {name} | {' | '.join(times)} | {peak:.2f} |")


def sparse():
    print("\n| 1.8 million entries | signals | SciPy, ms | Sparse, ms |\n| --- | --- | --- | --- |")
    for dtype in ("float32", "float64", "complex64"):
        matrix = scipy.sparse.random_array(
            (10000, 36000), density=0.005, dtype=dtype, rng=0
        ).tocsr()
        operator = uvamp.Sparse(matrix)
        for count in (1, 16):
            x = np.ones((count, 36000), dtype)
            times = milliseconds(matrix.dot, x.T), milliseconds(operator, torch.from_numpy(x))
            print(f"| {dtype} | {count} | {' | '.join(times)} |")


if __name__ == "__main__":
    products()
    sparse()
