"""An int8 matrix on disk: the cost of a pass over it, and a recovery by the `reconstruct` command.

OMP_NUM_THREADS=1 python benchmarks/on_disk.py passes
OMP_NUM_THREADS=1 python benchmarks/on_disk.py recover [--genotypes] [--rows M --columns N]

The files go in a temporary folder, and the largest takes M·N bytes. Times are CPU seconds, with the
matrix in the page cache. The memory is read from Linux's /proc.
"""

import argparse
import re
import resource
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import torch

from unrolled_vamp.cli.app import app
from unrolled_vamp.operators.streamed import Streamed

DENSITY, SNR_DB = 0.02, 40
BAND = 100  # The rows that are drawn at once.


def bands(rows, columns, genotypes):
    """Entries ±1, or counts 0, 1 and 2 of an allele whose frequency differs between columns."""
    random = np.random.default_rng(0)
    limits = (256 * random.uniform(0.05, 0.5, columns)).astype(np.uint8)
    for start in range(0, rows, BAND):
        shape = 1 + genotypes, min(BAND, rows - start), columns
        draws = np.frombuffer(random.bytes(np.prod(shape)), np.uint8).reshape(shape)
        yield (draws < limits).sum(0, np.int8) if genotypes else (draws[0] & 2).view(np.int8) - 1


def make_problem(folder, rows, columns, genotypes):
    """Write A.npy and y.npy. Return x, and the NMSE in dB of least squares on its true support."""
    random = np.random.default_rng(1)
    support = np.flatnonzero(random.random(columns) < DENSITY)
    values = random.standard_normal(len(support))
    A = np.lib.format.open_memmap(folder / "A.npy", "w+", np.int8, (rows, columns))
    clean, gram = [], np.zeros((len(support),) * 2)
    for index, band in enumerate(bands(rows, columns, genotypes)):
        A[index * BAND :][:BAND] = band
        used = band[:, support].astype(float)
        clean.append(used @ values)
        gram += used.T @ used
    A.flush()
    y = np.concatenate(clean)
    noise = y.var() * 10 ** (-SNR_DB / 10)
    np.save(folder / "y.npy", (y + noise**0.5 * random.standard_normal(rows)).astype(np.float32))
    x = np.zeros(columns)
    x[support] = values
    return x, 10 * np.log10(noise * np.trace(np.linalg.inv(gram)) / (x @ x))


def recover(folder, rows, columns, genotypes):
    x, known_support_db = make_problem(folder, rows, columns, genotypes)
    passes, memory, multiply = [], [], Streamed.multiply

    def watched(operator, values, is_adjoint):
        start = time.process_time()
        result = multiply(operator, values, is_adjoint)
        passes.append((values.numel() // values.shape[-1], time.process_time() - start))
        memory.append(int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]))
        return result

    # The limit counts all private memory, so the run itself proves what the samples suggest.
    resource.setrlimit(resource.RLIMIT_DATA, (10**9, resource.RLIM_INFINITY))
    Streamed.multiply, start = watched, time.process_time()
    y, A, out = (str(folder / name) for name in ("y.npy", "A.npy", "x.npy"))
    app(["reconstruct", y, "--matrix", A, "--out", out], standalone_mode=False)
    seconds, (vectors, in_passes) = time.process_time() - start, np.sum(passes, 0)
    error_db = 10 * np.log10(np.sum((np.load(out) - x) ** 2) / (x @ x))
    print(
        f"{rows}×{columns}: {error_db:.1f} dB, against {known_support_db:.1f} dB with the support "
        f"known. {len(passes)} passes for {vectors:.0f} vectors took {in_passes:.0f} of "
        f"{seconds:.0f} s. Memory beside the page cache: {max(memory) / 1000:.0f} MB."
    )


def time_passes(folder, columns, genotypes):
    """Nanoseconds an entry for each way to store 1000 rows, beside a plain product in memory."""
    A = np.concatenate([*bands(1000, columns, genotypes)])
    dense = torch.from_numpy(A).float()
    products = {"float32 in memory, by `@`": (lambda x: x @ dense.T, lambda y: y @ dense)}
    stores = {}
    for name, array in {"C": A, "Fortran": np.asfortranarray(A), "float32": dense.numpy()}.items():
        np.save(folder / f"{name}.npy", array)
        stores[f".npy, {name}"] = np.load(folder / f"{name}.npy", mmap_mode="r")
    file = h5py.File(folder / "A.h5", "w")
    for name, options in {
        "plain": {},
        "chunks": {"chunks": True},
        "gzip": {"compression": "gzip", "compression_opts": 1},
    }.items():
        stores[f"HDF5, {name}"] = file.create_dataset(name, data=A, **options)
    for name, store in stores.items():
        operator = Streamed(store)
        products[name] = operator.product, operator.adjoint_product
    print("| matrix | 1 vector | 4 | 16 |\n| --- | --- | --- | --- |")
    for name, (product, adjoint) in products.items():
        cells = []
        for count in (1, 4, 16):
            start = time.process_time()
            for _ in range(2):
                adjoint(product(torch.ones(count, columns)))
            cells.append(f"{(time.process_time() - start) / 4 / A.size * 1e9:.2f}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=["passes", "recover"])
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--columns", type=int, default=100_000)
    parser.add_argument("--genotypes", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if given.task == "passes":
            time_passes(Path(scratch), given.columns, given.genotypes)
        else:
            recover(Path(scratch), given.rows, given.columns, given.genotypes)
