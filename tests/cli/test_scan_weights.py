"""`reconstruct --weights` for scans and photographs."""

import json

import numpy as np
import pytest
import scipy.signal

from tests.tasks.imaging.instruments import coils, kspace, phantom, psnr, sinogram

X, DEGREES = phantom(), np.arange(0, 180, 12.0)
PATTERNS = np.random.default_rng(0).normal(size=(400, 1024)) / 20
KERNEL = np.array([[1, 2, 0], [0, 4, 1], [0, 0, 4]]) / 12
# The measurements as stored, the shape of their weights, and the options.
SCANS = {
    "mri": (np.moveaxis(kspace(X, coils()), 0, -1), (32, 32, 1), "--operator mri --axes y,x,coil"),
    "ct": (sinogram(X, DEGREES).T, (15,), "--operator ct --axes detector,angle --centre 16"),
    "noise": (X + 0.2 * PATTERNS[0].reshape(32, 32), (32, 32), "--operator noise"),
    "blur": (
        scipy.signal.convolve(X, KERNEL, "same") + 0.1 * PATTERNS[0].reshape(32, 32),
        (32, 32),
        "--operator blur --kernel kernel.npy",
    ),
    "readings": (
        PATTERNS @ X.ravel() + 0.06 * PATTERNS[:, 0],
        (400,),
        "--shape 32x32 --matrix patterns.npy",
    ),
}
DEVIATIONS = {"mri": 0.003, "ct": 0.02, "noise": 0.01, "blur": 0.005, "readings": 0.003}


@pytest.mark.parametrize("kind", SCANS)
def test_weights_follow_the_stored_axes_and_discount_bad_measurements(command_line, kind):
    y, shape, options = SCANS[kind]
    random = np.random.default_rng(1)
    weights = random.choice([1, 1e-4, 0], shape, p=[0.8, 0.1, 0.1])
    if kind == "mri":
        weights[10:22, 10:22] = 1
    deviations = DEVIATIONS[kind] * np.select([weights == 0, weights < 1], [1e4, 100]) * (y != 0)
    np.save("y.npy", y + deviations * random.normal(size=y.shape))
    np.save("patterns.npy", PATTERNS)
    np.save("kernel.npy", KERNEL)
    np.savez("more.npz", weights=weights, angles=DEGREES, maps=np.moveaxis(coils(), 0, -1))
    options += {"mri": " --maps more.npz", "ct": " --angles more.npz"}.get(kind, "")
    code, out, error = command_line(
        f"reconstruct y.npy {options} --weights more.npz --out x.npy --json"
    )
    assert code == 0, error
    assert psnr(np.load("x.npy"), X) > 30
    assert kind == "mri" or json.loads(out)["missing"] == (weights + 0 * y == 0).sum()


def test_weights_on_counts_multiply_those_of_their_line_integrals(command_line):
    random, degrees = np.random.default_rng(2), np.arange(0, 180, 9.0)
    weights = np.tile([[1], [1], [1e-4], [1]], (5, 32))
    weights[4], weights[9:11, 12:20], weights[:, 21] = 0, 0, 0
    integrals = sinogram(X, degrees, deviation=0) / 5 + (weights < 1) * random.normal(size=(20, 32))
    counts = np.where(weights, random.poisson(20000 * np.exp(-integrals)), 65535)
    np.savez("scan.npz", counts=counts, white=20000, angles=degrees, weights=weights)
    code, out, error = command_line(
        "reconstruct scan.npz --operator ct --centre 16 --weights scan.npz --out x.npy --json"
    )
    assert code == 0, error
    assert psnr(5 * np.load("x.npy"), X) > 33
    assert json.loads(out)["missing"] == (weights == 0).sum()


@pytest.mark.parametrize(
    ("options", "weights", "cause"),
    [
        ("k.npy --operator mri", np.arange(1, 5).reshape(4, 1, 1), "the coils are mixed"),
        ("rgb.npy --operator noise", np.arange(1, 4).reshape(3, 1, 1), "the colours are mixed"),
        ("k.npy --operator mri", np.ones(5), "but the measurements 4×32×32"),
        ("k.npy --operator mri", -np.ones(32), "at least 0"),
        ("k.npy --operator mri", np.full(32, np.nan), "holds nan"),
    ],
)
def test_weights_that_cannot_apply_are_refused_with_the_cause(
    command_line, options, weights, cause
):
    np.save("k.npy", kspace(X, coils()))
    np.save("rgb.npy", np.stack([X, X, X]))
    np.save("w.npy", weights)
    code, _, error = command_line(f"reconstruct {options} --weights w.npy --out x.npy")
    assert code == 1 and cause in " ".join(error.split())
