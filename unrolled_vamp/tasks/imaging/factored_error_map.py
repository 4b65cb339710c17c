"""The error map that older checkpoints of a network for pictures hold."""

import torch
from torch import Tensor, nn

from unrolled_vamp.tasks.imaging.error_map import ErrorMap, log_share
from unrolled_vamp.tasks.imaging.fields import local_means, window_means
from unrolled_vamp.tasks.imaging.operator_features import FEATURES
from unrolled_vamp.tasks.imaging.perceptron import Perceptron

_FIELDS, _WIDTH = 9, 16
_SUMMARY = 2 * _FIELDS + FEATURES + 3


class FactoredErrorMap(ErrorMap):
    """A picture's mean squared error from one small network, times each pixel's share from a CNN.

    It predicts too little error in holes and under missing angles, so nothing trains it.
    """

    is_factored = True

    def __init__(self) -> None:
        nn.Module.__init__(self)
        self.trend, self.bend = nn.Linear(_SUMMARY, 1), Perceptron(_SUMMARY, 32, 1)
        self.context = Perceptron(_SUMMARY, _WIDTH, _WIDTH)
        self.select = nn.Conv2d(3 * _FIELDS, _WIDTH, 1)
        self.read = nn.Sequential(
            nn.SiLU(),
            nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1, padding_mode="replicate"),
            nn.SiLU(),
            nn.Conv2d(_WIDTH, _WIDTH, 3, padding=3, dilation=3, padding_mode="replicate"),
            nn.SiLU(),
            nn.Conv2d(_WIDTH, 1, 1, bias=False),
        )

    def shares(self, fields: Tensor, context: Tensor) -> Tensor:
        fields, context = (each.to(self.select.weight.dtype) for each in (fields, context))
        typical = log_share(window_means(fields, 8)).mean((-2, -1))
        summary = torch.cat([log_share(fields.mean((-2, -1))), typical, context], -1)
        near, far = (log_share(local_means(fields, reach)) for reach in (1, 4))
        shift = self.context(summary)[..., None, None]
        read = self.read(self.select(torch.cat([log_share(fields), near, far], 1)) + shift)
        shape = (2 * read[:, 0] + 1.5 * near[:, 0]).exp()
        shape = shape / ((shape * (fields[:, 0] > 0)).mean((-2, -1), keepdim=True) + 1e-6)
        level = (self.trend(summary) + 2 * self.bend(summary)).exp().unsqueeze(-1)
        return level * (0.1 + 0.9 * shape)
