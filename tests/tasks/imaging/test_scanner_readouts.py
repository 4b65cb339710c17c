"""The last steps for real scanners."""

import numpy as np
import torch

from unrolled_vamp.tasks.imaging.scanner_readouts import pixel_means


def test_pixel_means_undo_what_interpolation_asks_for_unless_the_data_are_exact():
    frequency, y = 0.1, torch.ones(3, 40)
    wave = torch.cos(2 * torch.pi * frequency * torch.arange(40.0)).expand(5, 40)
    sharp = wave / np.sinc(frequency) ** 2
    means = pixel_means(sharp, y, torch.tensor([1.0]))
    torch.testing.assert_close(means[:, 1:-1], wave[:, 1:-1], atol=1e-3, rtol=0)
    assert torch.equal(pixel_means(sharp, y, torch.zeros(1)), sharp)
