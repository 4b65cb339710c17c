"""The last steps for real scanners."""

import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp
from unrolled_vamp.tasks.imaging.scanner_readouts import pixel_means, with_grain


@pytest.mark.parametrize(("variance", "share"), [(1e-6, 1), (4e-4, 0.25)])
def test_faint_noise_is_put_back_whole_and_strong_noise_in_part(variance, share):
    torch.manual_seed(0)
    maps = torch.tensor([0.6, 0.8j])[:, None, None].expand(2, 6, 6)
    scanner, x = uvamp.MultiCoil(maps, torch.ones(6, 6)), torch.ones(6, 6, dtype=torch.cfloat)
    grain = torch.randn_like(x)
    finished = with_grain(x, scanner, scanner(grain), torch.tensor([variance]))
    torch.testing.assert_close(finished, x + share * grain)


def test_pixel_means_undo_what_interpolation_asks_for_unless_the_data_are_exact():
    frequency, y = 0.1, torch.ones(3, 40)
    wave = torch.cos(2 * torch.pi * frequency * torch.arange(40.0)).expand(5, 40)
    sharp = wave / np.sinc(frequency) ** 2
    means = pixel_means(sharp, y, torch.tensor([1.0]))
    torch.testing.assert_close(means[:, 1:-1], wave[:, 1:-1], atol=1e-3, rtol=0)
    assert torch.equal(pixel_means(sharp, y, torch.zeros(1)), sharp)
