"""Agreement with the measured samples."""

import numpy as np
import torch

import unrolled_vamp as uvamp


def test_enough_steps_give_the_nearest_signal_that_agrees():
    rng = np.random.default_rng(0)
    A, x, y = rng.normal(size=(4, 9)), rng.normal(size=(2, 9)), rng.normal(size=(2, 4))
    nearest = x + (y - x @ A.T) @ np.linalg.pinv(A).T
    np.testing.assert_allclose(uvamp.keep_measured(x, y, A, steps=6), nearest, atol=1e-8)


def test_fourier_samples_are_put_back_and_the_other_frequencies_stay():
    torch.manual_seed(0)
    mask, (x, y) = torch.rand(8, 6) < 0.4, torch.randn(2, 8, 6, dtype=torch.cfloat)
    kept = uvamp.keep_measured(x, y, uvamp.MaskedFourier(mask))
    spectrum, before = torch.fft.fft2(torch.stack([kept, x]), norm="ortho")
    torch.testing.assert_close(spectrum, y.where(mask, before))
