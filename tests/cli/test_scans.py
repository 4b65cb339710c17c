"""`reconstruct` from an instrument's files to pictures."""

import json
import re
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.signal
import tifffile

import unrolled_vamp as uvamp
from tests.tasks.imaging.instruments import (
    coils,
    disc_means,
    disc_shadows,
    folded,
    kspace,
    phantom,
    psnr,
    sinogram,
)
from unrolled_vamp.cli.scan_files import read_values
from unrolled_vamp.io.arrays import read_array, write_array
from unrolled_vamp.tasks.imaging.scans import pieces

X, MAPS, DEGREES = phantom(), coils(), np.arange(0, 180, 12.0)
KERNEL = np.array([[1, 2, 0], [0, 4, 1], [0, 0, 4]])


@pytest.fixture
def run(command_line):
    def run(line, status=0):
        code, out, error = command_line(f"reconstruct {line}")
        assert code == status, error
        return out, error

    return run


def test_a_scan_keeps_the_phase_and_scale_of_its_maps_under_unequal_coils(run):
    x = X * np.exp(1j * np.linspace(0, 2, 32))
    deviations = 0.004 * np.array([1, 1, 2, 4])[:, None, None]
    np.savez("scan.npz", kspace=1e-6 * kspace(x, 3 * MAPS, deviations), maps=3 * MAPS, mask=X > 0)
    out, error = run("scan.npz --operator mri --out x.npy --error-map v.h5 --json")
    report, estimate = json.loads(out), 1e6 * np.load("x.npy")
    assert psnr(estimate, x) > 45 and "Using --maps scan.npz:maps" in error
    assert "Reconstructing: 0%" in error and "Reconstructing: 100%" in error
    assert 0.3 < report["noise_variance"] / np.mean((1e-6 * deviations) ** 2) < 3
    predicted = -10 * np.log10(1e12 * read_array("v.h5:variance").mean())
    out = run("scan.npz:kspace --operator mri --out found.npy --error-map found-v.npy")[0]
    assert "with maps from the centre" in out  # Those have norm 1, so x is 3 times as large.
    assert np.load("found-v.npy").mean() / read_array("v.h5").mean() == pytest.approx(9, rel=0.7)
    peak_db = 20 * np.log10(abs(estimate).max())
    assert report["predicted_psnr_db"] == pytest.approx(predicted + peak_db, abs=0.01)


def test_barts_stack_gets_maps_and_comes_back_with_barts_axes(run, monkeypatch):
    monkeypatch.setattr(pieces, "MAP_ABOVE_BYTES", 0)
    x = np.stack([phantom((32, 24), seed) for seed in (0, 1)])
    stack = kspace(x, coils((32, 24))).transpose(2, 3, 1, 0)
    write_array("k.cfl", stack.reshape(1, 32, 24, 4, *[1] * 9, 2))
    out, _ = run("k --operator MRI --out x.cfl")
    assert "2 slices of 32×24 from 4 coils" in out
    assert re.search(r"Noise variance: \S+, found.*\nPredicted PSNR: \d\d", out)
    assert psnr(abs(read_array("x")), np.moveaxis(x, 0, -1).reshape(1, 32, 24, *[1] * 10, 2)) > 38


def test_an_object_that_folds_over_gets_two_sets_of_maps_found_or_given(run):
    pictures = folded(phantom((48, 32)) * coils((48, 32), 6), 10)
    x, k = np.linalg.norm(pictures, axis=0), kspace(np.ones((28, 32)), pictures)
    np.save("k.npy", k)
    assert "two sets" in run("k.npy --operator mri --out x.npy")[0]
    maps = uvamp.coil_maps(k, sets=2)
    one_set = uvamp.load("image")(k, uvamp.MultiCoil(maps[0], k.any(0))).abs().numpy()
    assert psnr(abs(np.load("x.npy")), x) > max(40, psnr(one_set, x) + 6)
    write_array("k.cfl", k.transpose(1, 2, 0)[None])
    write_array("maps.cfl", maps.numpy().transpose(2, 3, 1, 0)[None])
    assert "two sets" in run("k.cfl --operator mri --maps maps.cfl --out given.npy")[0]
    assert psnr(abs(np.load("given.npy")), x) > 40


def test_an_echo_off_the_centre_costs_nothing(run):
    x, maps = phantom((48, 48)), coils((48, 48))
    ramp = np.exp(2j * np.pi * (2 * np.arange(48)[:, None] + 9 * np.arange(48)) / 48)
    np.savez("scan.npz", kspace=kspace(x * ramp, maps), maps=maps)
    run("scan.npz --operator mri --out given.npy")
    run("scan.npz:kspace --operator mri --out found.npy")
    assert psnr(np.load("given.npy"), x * ramp) > 47
    assert psnr(abs(np.load("found.npy")), x) > 44


def test_barts_slices_from_one_coil_stay_slices(run):
    x = np.stack([phantom((32, 24), seed) for seed in (0, 1)])
    stack = kspace(x, np.ones((1, 32, 24)))[:, 0].transpose(1, 2, 0)
    write_array("k.cfl", stack.reshape(32, 24, *[1] * 11, 2))
    run("k.cfl --operator mri --out x.npy")
    assert psnr(abs(np.load("x.npy")), x) > 33
    np.save("k.npy", stack)
    run("k.npy --operator mri --axes y,x,slice --out x.cfl")
    np.testing.assert_allclose(read_array("x.cfl"), np.load("x.npy").transpose(1, 2, 0), atol=1e-5)
    write_array("slab.cfl", stack)  # BART's dimension 2 holds frequencies.
    error = run("slab.cfl --operator mri --out y.npy", 1)[1]
    assert "a volume's" in error and "--axes y,x,slice." in error


def test_counts_of_a_fan_beam_beside_their_white_and_dark_fields(run):
    degrees, x = np.arange(0, 360, 15.0), disc_means(32)
    white = 4000 * np.random.default_rng(0).uniform(0.7, 1.3, (1, 32))
    counts = np.random.default_rng(1).poisson(white * np.exp(-disc_shadows(32, degrees, 60) / 8))
    with h5py.File("scan.h5", "w") as file:
        file["exchange/data"], file["exchange/theta"] = (
            (counts[:, None] + 100).astype("u2"),
            degrees,
        )
        file["exchange/data_white"] = np.stack([white + 130, white + 70])
        file["exchange/data_dark"] = np.full((3, 1, 32), 100, "u2")
    out, error = run("scan.h5 --operator ct --source-distance 60 --out x.npy")
    assert "exchange/data_white" in error and "exchange/data_dark" in error
    assert "as counts" in out and "fan beam" in out
    assert psnr(8 * np.load("x.npy"), x) > 31


def test_a_fan_beam_that_is_read_as_a_parallel_one_is_unreliable(run):
    degrees = np.arange(0, 360, 20.0)
    np.savez("scan.npz", sinogram=disc_shadows(32, degrees, 60), angles=degrees)
    out, _ = run("scan.npz --operator ct --out x.npy")
    assert "unreliable" in out and "the views fit a fan beam" in out


def test_counts_without_a_white_field_take_it_from_the_air_and_a_failure_names_the_geometry(run):
    degrees = np.arange(0, 40, 10.0)
    counts = 900 * np.exp(-disc_shadows(24, degrees) / 8)
    counts[1, 9], counts[2, 0] = np.nan, np.inf
    np.savez("scan.npz", counts=counts, angles=degrees)
    np.savez("unnamed.npz", data=counts, angles=degrees)
    out, error = run("scan.npz --operator ct --out x.npy")
    assert "Missing measurements" in out and "Warning" not in error
    assert "Using --white air" in error and "needs --source-distance" in out
    assert 8 * np.load("x.npy").sum() == pytest.approx(disc_means(24).sum(), rel=0.1)
    assert "--white air" in run("unnamed.npz --operator ct --out y.npy", 1)[1]
    assert "need --white" in run("unnamed.npz --operator ct --dark scan.npz --out y.npy", 1)[1]


@pytest.mark.parametrize(("dtype", "unit"), [("i1", 127), ("i2", 32767), ("i4", 65535)])
def test_a_tiff_of_signed_measurements_keeps_its_zero(dtype, unit, tmp_path):
    values = np.array([[-100, 0, 3], [120, -1, 50]], dtype)
    tifffile.imwrite(tmp_path / "y.tif", values, photometric="minisblack")
    np.testing.assert_allclose(unit * read_values(f"{tmp_path}/y.tif", "ct"), values, rtol=1e-6)


def test_kspace_may_be_pairs_of_real_numbers_and_must_be_finite(tmp_path):
    k, file = kspace(X, MAPS), f"{tmp_path}/k.npz"
    spoiled = np.where(k[2, 4, 5] == k, np.inf, k)
    np.savez(file, kspace=np.stack([k.real, k.imag], -1), real=abs(k), spoiled=spoiled)
    np.testing.assert_array_equal(read_values(file, "mri"), k)
    for name, cause in {"real": "real numbers", "spoiled": r"first at \[2, 4, 5\]"}.items():
        with pytest.raises(uvamp.InputError, match=cause):
            read_values(f"{file}:{name}", "mri")


def test_an_array_with_a_last_axis_of_three_or_four_is_colours_or_named_slices(run):
    x = np.stack([X, X**2, 0.8 - X, X.T])[:, 8:24, 8:24]
    np.savez("colour.npz", photo=np.moveaxis(x[:3], 0, -1), kernel=[[1.0]])
    np.savez("four.npz", photo=np.moveaxis(x, 0, -1), kernel=[[1.0]])
    assert "1 colour picture of 16×16" in run("colour.npz --operator blur --out c.npy")[0]
    assert psnr(np.load("c.npy"), x[:3]) > 35
    assert "--axes y,x,slice" in run("four.npz --operator blur --out x.npy", 1)[1]
    run("four.npz --operator blur --axes y,x,slice --out x.npy")
    assert psnr(np.load("x.npy"), x) > 35


def test_a_turned_sinogram_off_the_middle_with_radians(run):
    x = np.pad(phantom((26, 26)), 3)
    with h5py.File("scan.h5", "w") as file:
        file["exchange/data"] = sinogram(x, DEGREES, 17.5).T
        file["exchange/theta"] = np.deg2rad(DEGREES)
    assert "Try --axes detector,angle" in run("scan.h5 --operator ct --out x.png", 1)[1]
    out, error = run("scan.h5 --operator ct --axes detector,angle --out x.png --error-map e.png")
    assert "radians" in error and "detector 17.5" in out
    white, worst = map(float, re.findall(r"white is \D*(\S+)\.$", out, re.MULTILINE))
    assert psnr(white * uvamp.read_picture("x.png"), x) > 33
    assert 0 < worst < 0.2 and uvamp.read_picture("e.png").max() == 1


def test_a_colour_photograph_with_a_kernel_of_counts(run):
    x = np.stack([X, X**2, 0.8 - X])
    photo = scipy.signal.convolve(x, KERNEL[None] / KERNEL.sum(), "valid")
    uvamp.write_picture("photo.png", photo)
    np.savetxt("kernel.csv", KERNEL, "%d", ",")
    run("photo.png --operator blur --kernel kernel.csv --out x.png --error-map v.npy")
    inside = x[:, 1:-1, 1:-1]
    assert psnr(uvamp.read_picture("x.png"), inside) > psnr(photo, inside) + 6
    assert np.load("v.npy").shape == photo.shape


def test_patterns_of_zeros_and_ones(run):
    patterns = np.random.default_rng(0).random((300, 32, 24)) < 0.5
    x = phantom((32, 24))
    np.save("patterns.npy", patterns.reshape(300, -1))
    np.savetxt("y.txt", (patterns * x).sum((1, 2)))
    run("y.txt --matrix patterns.npy --shape 32x24 --out x.mat")
    assert psnr(read_array("x.mat"), x) > 33


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("nope.npy --operator ct --out k.npy", "already exists"),
        ("nope.npy --operator ct --out x.png --error-map k.npy/e.png", "not a folder"),
        ("nope.npy --operator ct --out x.dcm", "End its name in"),
        ("nope.npy --operator ct --out x.npy --error-map x.npy", "same file"),
        ("k.npy --operator mri --out x.png", "one picture, but there are 2"),
        ("k.npy --operator mri --out x.npy --model lvamp", "not a network for pictures"),
        ("k.npy --operator mri --out x.npy --angles k.npy", "goes with --operator ct"),
        ("k.npy --operator mri --out x.npy --basis dct", "does not go with"),
        ("k.npy --operator ct --out x.npy", "needs --angles"),
        ("k.npy --operator mri --out x.npy --axes coil,y,x", "Name every axis"),
        ("k.npy --matrix k.npy --out x.npy --axes y,x", "goes with --operator"),
        ("k.npy --operator blur --out x.npy", "needs --kernel"),
        ("k.npy --matrix k.npy --shape 64 --out x.npy", "as in 64x64"),
        ("k.npy --matrix k.npy --shape 8x8 --out x.npy", "M×64"),
    ],
)
def test_a_mistake_is_named_before_the_work(run, line, cause):
    np.save("k.npy", kspace(np.stack([X, X]), MAPS))
    out, error = run(line, 1)
    assert cause in error and error.count("\n") == 1 and not out
    assert [path.name for path in Path().iterdir()] == ["k.npy"]
