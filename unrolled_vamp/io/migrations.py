"""Older checkpoint formats, brought to today's as they load. See docs/checkpoints.md."""

import re
from typing import Any

import torch
from torch import Tensor

Tree = dict[str, Any]
Weights = dict[str, Tensor]

DERIVED = "own_start."
"""The prefix of the tensors that a network works out from its operator and its prior."""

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


def from_version_2(architecture: Tree, state: Weights) -> tuple[Tree, Weights]:
    """All networks came to share one solver, with three rules."""
    architecture = _with_shared_cnn(architecture)
    for key in [key for key in state if key.endswith("noise_gains")]:
        _move_cnn(key.removesuffix("noise_gains"), state)
    if architecture["type"] == "WarmVAMP":
        return _as_splitting(architecture, state)
    if architecture["type"] == "ImageNetwork":
        return _as_three_stacks(architecture, state)
    if architecture.get("self_tuning"):  # Its noise variance was only a floor.
        architecture["finds_noise"] = True
    return architecture, state


def _with_shared_cnn(tree: Any) -> Any:
    if not isinstance(tree, dict):
        return tree
    renamed = {"type": "CorrectedPrior"} if tree.get("type") == "ConvDenoiser" else {}
    return {key: _with_shared_cnn(value) for key, value in tree.items()} | renamed


def _move_cnn(prefix: str, state: Weights) -> None:
    """Give a ConvDenoiser's weights to the CNN that learned priors use.

    Its gains were linear in the noise level l, and that CNN's come from a layer of SiLUs. Two of
    them suffice, because SiLU(l) − SiLU(−l) = l.
    """
    for key in [k for k in state if re.match(re.escape(prefix) + r"(head|blocks|tail)\.", k)]:
        state[f"{prefix}stack.{key.removeprefix(prefix)}"] = state.pop(key)
    gains = state.pop(prefix + "noise_gains")
    offsets, slopes = torch.cat([torch.zeros_like(gains[:, :1]), gains], 1).flatten(1)
    signs = gains.new_tensor([1, -1] + 30 * [0])
    state[prefix + "stack.context.0.weight"] = signs[:, None]
    state[prefix + "stack.context.0.bias"] = torch.zeros_like(signs)
    state[prefix + "stack.modulation.weight"] = slopes[:, None] * signs
    state[prefix + "stack.modulation.bias"] = offsets


def _as_splitting(old: Tree, state: Weights) -> tuple[Tree, Weights]:
    """A WarmVAMP as VAMP with the splitting rule. Its first layer becomes the initializer.

    It took r₁ ← r₁ + ρ (x₂ − x₁) after r₂ = x₁ + c (x₁ − r₁), which is splitting with h = c and, in
    the next layer, g = 1/c and d = ρ c/(1 + c). Each stored θ is the logarithm of a factor.
    """

    def under(prefix: str, new_prefix: str) -> Weights:
        return {new_prefix + k[len(prefix) :]: v for k, v in state.items() if k.startswith(prefix)}

    def theta(layer: int, name: str) -> Tensor:
        return state.get(f"layers.{layer}.rule.{name}.theta", torch.zeros(()))

    s, right = state["operator.singular_values.exact"].double(), state["operator.right.exact"]
    matrix = s[:, None] * (torch.view_as_complex(right) if right.ndim == 3 else right)
    denoiser, steps, variance = old["denoiser"], old["depth"] - 1, old["variance"]
    start = {"type": "PosteriorStart", "matrix": matrix, "prior": denoiser.get("prior", denoiser)}
    new = {key: old[key] for key in ("operator", "denoiser", "noise_variance")} | {
        "type": "VAMP",
        "depth": max(steps, 1),
        "learn": ["denoiser", "rule"] if old["learn"] else [],
        "tied": ["denoiser"],
        "balance": False,
        "initializer": start | {"step": variance if steps else None},
    }
    weights = under("operator.", "operator.") | under("layers.0.posterior", "initializer.posterior")
    weights |= under("layers.0.denoiser." + "prior." * ("prior" in denoiser), "initializer.prior.")
    weights["initializer.matrix.exact"] = torch.view_as_real(matrix) if right.ndim == 3 else matrix
    for k in range(max(steps, 1)):
        weights |= under("layers.0.denoiser.", f"layers.{k}.denoiser.")
        weights[f"layers.{k}.lmmse.noise.theta"] = torch.zeros(())
    for k in range(steps):
        thetas = {
            "variance": theta(k + 1, "variance"),
            "reflection": theta(k + 1, "onsager"),
            "linear_variance": theta(k, "linear_variance"),
            "gain": -theta(k, "onsager"),
            "damping": theta(k, "relaxation") + (2 * theta(k, "onsager").sigmoid()).log(),
        }
        weights |= {f"layers.{k}.rule.schedule.{name}.theta": t for name, t in thetas.items()}
    if steps:
        schedule = {"type": "ConstantSchedule", "variance": variance}
        new["rule"] = {"type": "Splitting", "schedule": schedule}
        new["readout"] = {"type": "MeasuredModesReadout", "variance": variance}
        weights["readout.variance.theta"] = theta(steps, "linear_variance")
        weights["initializer.step.theta"] = state["layers.0.variance.theta"]
    return new, weights


# What an ImageNetwork's keys become after "layers.K.". The first match decides, and a key with no
# match was a second name for a part that the forms share.
_STACKS = [
    ("mixing.", ["layers.{}."]),
    ("grouped.rule.caution.", ["block_layers.{}.rule.relaxation.variance_factor."]),
    ("grouped.rule.share.", ["block_layers.{}.rule.relaxation.divergence_factor."]),
    ("grouped.", ["block_layers.{}."]),
    ("scheduled.rule.", ["splitting_layers.{}.rule.schedule."]),
    ("scheduled.", ["splitting_layers.{}."]),
    ("noise_finder.", [f"{s}layers.{{}}.noise_finder." for s in ("", "block_", "splitting_")]),
    ("error_map.", ["error_map."]),
]


def _as_three_stacks(architecture: Tree, state: Weights) -> tuple[Tree, Weights]:
    """Each of an ImageNetwork's layers held three forms, and each form became a stack."""
    architecture["learned_schedule"] = architecture.pop("advised", False)
    weights = {key: tensor for key, tensor in state.items() if not key.startswith("layers.")}
    for key in state.keys() - weights.keys():
        _, layer, name = key.split(".", 2)
        old, prefixes = next((pair for pair in _STACKS if name.startswith(pair[0])), ("", []))
        weights |= {new.format(layer) + name.removeprefix(old): state[key] for new in prefixes}
    return architecture, weights


def with_later_arguments(architecture: Tree, state: Weights) -> Tree:
    """The architecture, with the old behaviour for an argument that came after it was saved."""
    if "error_map.trend.weight" in state:
        return architecture | {"factored_error_map": True}
    return {"balance": False} | architecture if architecture["type"] == "AMP" else architecture


def with_later_weights(state: Weights, built: Weights) -> Weights:
    """The stored ``state``, with the derived tensors of the network as it was just ``built``.

    A user's module that was saved without a learned share keeps the whole of it.
    """
    stored = {key: tensor for key, tensor in state.items() if not key.startswith(DERIVED)}
    # The first entry is the share in all modes, and the module multiplies it by 10.
    whole = {
        key: torch.eye(len(own))[0] / 10
        for key, own in built.items()
        if key.endswith("model.shares")
    }
    return whole | stored | {key: own for key, own in built.items() if key.startswith(DERIVED)}


MIGRATIONS = {1: from_version_1, 2: from_version_2}
"""For each older version, the step to the next."""
