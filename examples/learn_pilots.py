"""Learn the pilots of a channel sounder together with the network that estimates the channel.

The channel has 64 taps, of which few are non-zero, and the early ones are the stronger. Twenty
pilot measurements must do. Gradients reach the matrix, so training moves it as any other weight.
"""

import sys

import torch

import unrolled_vamp as uvamp

TAPS, PILOTS, NOISE = 64, 20, 1e-3
steps = 30 if "--quick" in sys.argv else 400

generator = torch.Generator().manual_seed(0)
prior = uvamp.BernoulliGaussian(density=0.15)
profile = torch.exp(-torch.arange(TAPS) / 25)
pilots = torch.nn.Parameter(uvamp.Rayleigh(PILOTS, TAPS).batch(1, generator)[0])
net = uvamp.VAMP(None, prior, NOISE, depth=5, damping=0.7, learn=True)


def nmse(count: int, generator: torch.Generator) -> torch.Tensor:
    channels = profile * prior.sample((count, TAPS), generator, torch.complex64)
    sent = pilots * TAPS**0.5 / pilots.norm()  # The transmit power stays what it is.
    noise = NOISE**0.5 * torch.randn(count, PILOTS, dtype=torch.complex64, generator=generator)
    *_, estimate = net.estimates(channels @ sent.T + noise, sent)  # The last layer's.
    return (estimate - channels).norm() ** 2 / channels.norm() ** 2


def train(weights: list[torch.nn.Parameter], label: str) -> None:
    optimizer = torch.optim.Adam(weights, lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        nmse(128, generator).log().backward()
        optimizer.step()
    with torch.no_grad():
        print(f"{label}: {10 * nmse(2000, torch.Generator().manual_seed(1)).log10():.1f} dB")


layers = [weight for weight in net.parameters() if weight.requires_grad]
train(layers, "trained network, random pilots")
train([*layers, pilots], "trained network and pilots")
