import copy
import tracemalloc

import h5py
import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp
from unrolled_vamp.core import chunks
from unrolled_vamp.core.tensors import abs2
from unrolled_vamp.operators import streamed
from unrolled_vamp.operators.convert import as_operator
from unrolled_vamp.operators.streamed import Streamed

RANDOM = np.random.default_rng(0)
GENOTYPES = RANDOM.integers(0, 3, (37, 53)).astype(np.int8)
COMPLEX = GENOTYPES + 1j * RANDOM.standard_normal(GENOTYPES.shape)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(streamed, "_BLOCK_WIDTH", 16)
    monkeypatch.setattr(chunks, "CPU_ENTRIES", 80)


def mapped(folder, matrix):
    np.save(folder / "A.npy", matrix)
    return np.load(folder / "A.npy", mmap_mode="r")


def dataset(folder, matrix, **options):
    with h5py.File(folder / "A.h5", "w") as file:
        file.create_dataset("A", data=matrix, **options)
    return h5py.File(folder / "A.h5")["A"]


STORES = {
    "npy": mapped,
    "fortran": lambda folder, A: mapped(folder, np.asfortranarray(A)),
    "big-endian": lambda folder, A: mapped(folder, A.astype(A.dtype.newbyteorder(">"))),
    "reversed": lambda _, A: A[::-1].copy()[::-1],
    "tensor": lambda _, A: torch.from_numpy(A),
    "hdf5": dataset,
    "compressed": lambda folder, A: dataset(folder, A, chunks=(7, 20), compression="gzip"),
}
KINDS = {"int8": GENOTYPES, "uint16": GENOTYPES.astype("u2"), "bool": GENOTYPES > 0}
KINDS |= {"half": COMPLEX.imag.astype("f2"), "double": COMPLEX.imag.copy(), "complex": COMPLEX}


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("kind", KINDS)
def test_the_products_are_numpys(store, kind, tmp_path):
    operator = Streamed(STORES[store](tmp_path, KINDS[kind]), rows=slice(5, 33))
    A = KINDS[kind][5:33].astype(complex)
    for x in (COMPLEX[:6].reshape(2, 3, 53), COMPLEX[0].imag.astype("f4")):
        y = operator(x).numpy()
        assert y.real.dtype == x.real.dtype
        assert np.allclose(y, x @ A.T, atol=1e-4)
        assert np.allclose(operator.adjoint(y), y @ A.conj(), atol=1e-3)
    assert np.allclose(operator.entrywise(abs2)(np.ones(53)), (abs(A) ** 2).sum(1))
    assert float(operator.energy(torch.zeros(1))) == pytest.approx((abs(A) ** 2).sum())


def test_gradients_pass_through():
    x = torch.randn(53, dtype=torch.complex128, requires_grad=True)
    assert torch.autograd.gradcheck(Streamed(COMPLEX), x, fast_mode=True)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("store", ["npy", "fortran", "compressed"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_an_entry_that_is_not_finite_is_named(store, value, tmp_path):
    A = COMPLEX.imag.copy()
    A[30, 41] = value
    with pytest.raises(uvamp.InputError, match=rf"holds {value} at index \[30, 41\]"):
        Streamed(STORES[store](tmp_path, A), rows=slice(9, None))


@pytest.mark.parametrize("store", [mapped, dataset, lambda _, A: A])
def test_a_large_matrix_is_never_copied(store, tmp_path):
    A = store(tmp_path, np.ones((2100, 8000), np.int8))
    tracemalloc.start()
    operator = copy.deepcopy(as_operator(A))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert isinstance(operator, Streamed)
    assert peak < A.nbytes


def test_vamp_gives_what_it_gives_on_the_dense_matrix():
    A, prior = RANDOM.choice(np.int8([-1, 1]), (200, 400)), uvamp.BernoulliGaussian(0.1)
    y = prior.sample(400, generator=0) @ torch.from_numpy(A).float().T
    y += 0.05 * torch.randn(200, generator=torch.Generator().manual_seed(0))
    ours, dense = (uvamp.VAMP(each, prior, 0.05**2)(y) for each in (Streamed(A), A))
    assert (ours - dense).norm() < 1e-3 * dense.norm()
