"""Train a reconstructor as one layer of a classifier that sees only compressed measurements.

Each sparse signal's class is the quarter of it that holds the most energy. The network starts from
a wrong prior, and only the classification loss corrects it.
"""

import sys

import torch
from torch import nn

import unrolled_vamp as uvamp

STEPS = 5 if "--quick" in sys.argv else 300
A, prior = uvamp.IIDGaussian(50, 100).sample().float(), uvamp.BernoulliGaussian(0.1)


class LogEnergy(nn.Module):
    def forward(self, x):
        return x.unflatten(-1, (4, -1)).square().sum(-1).add(1e-3).log()


def batch(count):
    x = prior.sample((count, 100))
    return x @ A.T + 0.01 * torch.randn(count, 50), LogEnergy()(x).argmax(-1)


def accuracy():
    return (model(test_y).argmax(-1) == test_labels).float().mean()


torch.manual_seed(0)
reconstructor = uvamp.VAMP(A, uvamp.BernoulliGaussian(0.7), 0.3, depth=4, learn=True)
model = nn.Sequential(reconstructor, LogEnergy(), nn.Linear(4, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
test_y, test_labels = batch(2000)

print(f"accuracy before training: {accuracy():.0%}")
for _ in range(STEPS):
    y, labels = batch(128)
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(y), labels).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
print(f"accuracy after training: {accuracy():.0%}")
