"""Older checkpoint formats, brought to today's as they load. See docs/checkpoints.md."""

import re
from typing import Any

import torch
from torch import Tensor

Tree = dict[str, Any]
Weights = dict[str, Tensor]

_DAMPING = (r"damping\.", r"rule.damping.")
# For each network, what format 1's keys become after "layers.K.". The first match decides.
_RENAMED = {
    "VAMP": [_DAMPING],
    "LassoVAMP": [_DAMPING],
    "GeneralizedVAMP": [(r"vamp\.damping\.", "rule.damping."), (r"vamp\.", "")],
    "Detector": [(r"(damping_odds|adviser)\.", r"rule.\1.")],
    "WarmVAMP": [(r"(variance|linear_variance|onsager|relaxation)\.", r"rule.\1.")],
    "ImageNetwork": [
        (r"(lmmse|final)\.", r"mixing.\1."),
        (r"grouped\.damping\.", "grouped.rule.damping."),
        (r"scheduled\.", "scheduled.rule."),
    ],
}


def from_version_1(architecture: Tree, state: Weights) -> tuple[Tree, Weights]:
    """The Onsager rule became a part of the layer, and VAMP came to balance its matrix."""
    kind, migrated = architecture["type"], {}
    for key, tensor in state.items():
        match = re.fullmatch(r"(layers\.(\d+)\.)(.*)", key)
        if match is None or (kind == "WarmVAMP" and match[2] == "0"):
            migrated[key] = tensor
            continue
        layer, _, name = match.groups()
        for old, new in _RENAMED.get(kind, ()):
            if re.match(old, name):
                name = re.sub(old, new, name, count=1)
                break
        migrated[layer + name] = tensor
        if kind == "ImageNetwork" and name.startswith("denoiser."):
            migrated |= {f"{layer}{form}.{name}": tensor for form in ("mixing", "scheduled")}
        if kind == "LassoAMP":
            migrated[f"{layer}damping.theta"] = torch.zeros_like(tensor)
    textbook = {"balance": False} if kind in ("VAMP", "GeneralizedVAMP") else {}
    return architecture | textbook, migrated


MIGRATIONS = {1: from_version_1}
"""For each older version, the step to the next."""
