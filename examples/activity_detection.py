"""Grant-free access: which of 400 devices are sending, from 40 pilot symbols?

A device that is active is heard at all of the base station's antennas, so the antennas' channel
vectors share one support. More antennas then find more devices than the pilots alone could.
"""

import sys

import torch

import unrolled_vamp as uvamp

DEVICES, PILOT_LENGTH, NOISE = 400, 40, 0.02
frames = 20 if "--quick" in sys.argv else 500

generator = torch.Generator().manual_seed(0)
pilots = uvamp.IIDGaussian(PILOT_LENGTH, DEVICES, is_complex=True).sample()
prior = uvamp.JointlySparse(density=0.05)

print("antennas  missed  false alarms")
for antennas in (1, 2, 4, 8):
    net = uvamp.VAMP(uvamp.MultipleVectors(pilots, antennas), prior, NOISE, depth=20, damping=0.7)
    channels = prior.sample((frames, antennas, DEVICES), generator, torch.complex64)
    y = uvamp.GaussianNoise(NOISE).sample(net.operator(channels), generator)

    found = prior.activity(net.trace(y).states[-1].noisy) > 0.5
    active = channels.any(-2)
    missed, false_alarms = (~found[active]).float().mean(), found[~active].float().mean()
    print(f"{antennas:8} {missed:7.2%} {false_alarms:13.3%}")
