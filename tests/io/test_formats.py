"""Files of every released format version open and give the outputs that they gave when saved.

Never write these files again. A change that breaks one needs a new version and a migration.
"""

import re
from pathlib import Path

import pytest
import torch

import unrolled_vamp as uvamp
from unrolled_vamp.core.registry import build, registered_types
from unrolled_vamp.core.tensors import as_tensor
from unrolled_vamp.io.checkpoint import FORMAT_VERSION
from unrolled_vamp.operators.random.ensembles import Ensemble

FOLDER = Path(__file__).parent / "formats"


@torch.no_grad()
def run(net, case):
    net = uvamp.VAMP(None, net) if isinstance(net, uvamp.Denoiser) else net
    y = as_tensor(build(case["y"]))
    y = y.float() if case["single"] else y
    return net.trace(y, build(case.get("operator")), case.get("noise_variance")).estimates[-1]


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*/*.safetensors")), ids=lambda p: p.stem)
def test_a_released_file_gives_its_output(path):
    net = uvamp.load(path)
    estimate = run(net, net.recipe)
    expected = as_tensor(build(net.recipe["estimate"])).to(estimate.dtype)
    tolerance = 1e-3 if net.recipe["single"] else 1e-5
    if path.stem == "stationary-prior":  # Its output came from a start with a simulated trace.
        tolerance = 2e-3
    torch.testing.assert_close(estimate, expected, atol=tolerance, rtol=0)


def test_the_current_version_has_a_file_for_every_type():
    files = (FOLDER / f"version-{FORMAT_VERSION}").iterdir()
    saved = {n for f in files for n in re.findall(r'type\\": \\"(\w+)', f.read_text("latin-1"))}
    wanted = {
        name
        for name, cls in registered_types().items()
        # A network stores the matrix that an ensemble drew, and a module is the user's own type.
        if cls.__module__.startswith("unrolled_vamp.")
        and not issubclass(cls, Ensemble | uvamp.ModuleDenoiser)
    }
    assert not wanted - saved
