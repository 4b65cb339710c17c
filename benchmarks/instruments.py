"""Real MRI and CT scans, beside BART where it is installed, and the CPU time of their operators.

UNROLLED_VAMP_DATA=DIR OMP_NUM_THREADS=1 python benchmarks/instruments.py [mri ct products sparse]

DIR holds mri/brain-8coil.npz (Millard et al. 2022, from charlesmillard/P-VDAMP, with maps by
`bart ecalib -m1 -r24`) and tooth.npz (Gürsoy et al. 2014, from TomoPy). The network is given the
maps or the angles, and nothing else. Debian packages BART as `bart`.
"""

import argparse
import os
import resource
import shutil
import subprocess
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import scipy.sparse
import torch

import unrolled_vamp as uvamp
from unrolled_vamp.io.arrays import read_array, write_array
from unrolled_vamp.operators.transforms import patterns

DATA = Path(os.environ.get("UNROLLED_VAMP_DATA", "."))


def psnr(estimate, reference, where=...):
    errors = (np.asarray(estimate) - reference)[where]
    return 10 * np.log10(reference.max() ** 2 / np.mean(errors**2))


def bart(kspace, maps, weight):
    """The magnitude from BART's wavelet-regularized solver, and its CPU seconds."""
    with tempfile.TemporaryDirectory() as folder:
        for name, array in (("k", kspace), ("s", maps)):
            write_array(Path(folder, f"{name}.cfl"), np.moveaxis(array, 0, -1)[:, :, None])
        before = sum(os.times()[2:4])
        command = f"bart pics -S -l1 -r {weight} -i 100 k s x"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
        return abs(read_array(Path(folder, "x.cfl"))).squeeze(), sum(os.times()[2:4]) - before


def mri(net, options):
    print("| mask | PSNR | seconds | above 5%: given maps | coil_maps | BART | λ | seconds |")
    print("| --- " * 8 + "|")
    scan = np.load(DATA / "mri/brain-8coil.npz")
    reference, maps = abs(scan["reference"]), scan["maps"]
    bright = reference > 0.05 * reference.max()
    for name in ("mask5", "mask10", "lines4"):
        mask, y = scan[name], scan[name] * scan["kspace"]
        start = time.process_time()
        given = net(y, uvamp.MultiCoil(maps, mask)).abs()
        seconds = time.process_time() - start
        found = net(y, uvamp.MultiCoil(uvamp.coil_maps(y), mask)).abs()
        cells = [psnr(given, reference), seconds]
        cells += [psnr(x, reference, bright) for x in (given, found)]
        row = " | ".join(f"{cell:.2f}" for cell in cells)
        if shutil.which("bart") and options.weights:
            runs = [(*bart(y, maps, weight), weight) for weight in options.weights]
            x, seconds, weight = max(runs, key=lambda run: psnr(run[0], reference))
            row += f" | {psnr(x, reference):.2f} | {weight} | {seconds:.2f}"
        print(f"| {name} | {row} |", flush=True)


def ct(net, _):
    print("| views | PSNR | predicted | noise variance found |\n| --- | --- | --- | --- |")
    scan = np.load(DATA / "tooth.npz")
    reference = scan["reference"]
    inside = np.hypot(*np.mgrid[-96:96, -96:96]) <= 95
    for step in (4, 8):
        y = scan["sinogram"][::step]
        scanner = uvamp.Radon(reference.shape, scan["angles"][::step], pixels="means")
        found = uvamp.assess(net, y, scanner)
        predicted = 10 * np.log10(reference.max() ** 2 / found.variance.numpy()[inside].mean())
        measured = psnr(found.estimate, reference, inside)
        print(f"| {len(y)} | {measured:.2f} | {predicted:.2f} | {found.noise_variance:.1e} |")


def milliseconds(function, *arguments):
    timer = timeit.Timer(lambda: function(*arguments), timer=time.process_time)
    return f"{1e3 * min(timer.repeat(5, 1)):.1f}"


def products(*_):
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


def sparse(*_):
    print("| 1.8 million entries | signals | SciPy, ms | Sparse, ms |\n| --- | --- | --- | --- |")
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
    tables = {table.__name__: table for table in (mri, ct, products, sparse)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(tables))
    parser.add_argument("--model", default="image")
    parser.add_argument("--weights", nargs="*", default=[3e-4, 1e-3, 2e-3, 5e-3, 1e-2])
    options = parser.parse_args()
    for name in options.tables:
        tables[name](uvamp.load(options.model), options)
        print()
