"""Training the denoiser on pictures."""

import torch

import unrolled_vamp as uvamp
from unrolled_vamp.tasks.imaging.training.collages import TILE, Collages
from unrolled_vamp.tasks.imaging.training.losses import PictureDenoising
from unrolled_vamp.training.data import Batch


def test_phased_patches_are_signed_and_no_larger_than_the_picture():
    tiles = torch.rand(2, TILE, TILE, generator=torch.Generator().manual_seed(0))
    plain, phased = (Collages(tiles, 16, seed=0).draw(32, 0, share) for share in (0, 0.5))
    assert (phased.abs() <= plain).all() and phased.min() < -0.5
    assert 8 <= (phased == plain).flatten(1).all(1).sum() <= 24


def test_the_variance_output_learns_the_error():
    torch.manual_seed(0)
    net = uvamp.ImageNetwork(None, uvamp.UNetDenoiser([8], [1], True), depth=1, learn=True)
    loss, x = PictureDenoising(variance_weight=1), torch.zeros(4, 16, 16)
    optimizer = torch.optim.Adam(net.denoiser.variance_head.parameters(), 0.01)
    for _ in range(80):
        optimizer.zero_grad()
        loss(net, Batch(x, x), None).backward()
        optimizer.step()
    # The untrained U-Net changes nothing, so its error is t and its divergence 1.
    message = uvamp.Message(torch.randn(16, 16), torch.ones(1, 1), uvamp.Groups(2))
    assert 0.8 < net.denoiser(message).divergence < 1.2
