"""Files of every released format version open and give the outputs that they gave when saved.

Never write these files again. A change that breaks one needs a new version and a migration.
"""

import re
from pathlib import Path

import pytest
import torch

import unrolled_vamp as uvamp
from unrolled_vamp.core.registry import build, registered_types
from unrolled_vamp.core.tensors import as_tensor, normal_like, seeded
from unrolled_vamp.io.checkpoint import FORMAT_VERSION
from unrolled_vamp.layers.onsager import AdaptiveDamping
from unrolled_vamp.operators.random.ensembles import Ensemble
from unrolled_vamp.tasks.signals.fixed_point import bisected

FOLDER = Path(__file__).parent / "formats"


class SimulatedStart(uvamp.Start):
    """The start from which one file's output came: it simulates the trace Tr(Aᵀ S⁻¹ A).

    The library takes the exact trace. The layers forget a start only slowly, so that moves this
    file's output by 1e-3.
    """

    def __init__(self, gaussian):
        super().__init__()
        self.gaussian = gaussian

    def forward(self, problem):
        gaussian, A, y = self.gaussian, problem.operator.matrix(), problem.y
        noise, generator = problem.noise_variance[0], seeded(0, "start")
        white, unit = (normal_like(y.new_empty(64, size), generator)[:8] for size in A.T.shape)
        drawn = gaussian.filtered(white, torch.sqrt) @ A.T + noise.sqrt() * unit
        mean, values = gaussian.mean.value, gaussian.eigenvalues()
        crosses = gaussian.filtered(A, lambda each: each)
        scores = torch.linalg.solve(crosses @ A.T + noise * torch.eye(len(A)), A)
        u, trace = (y - A @ mean) @ scores, (drawn @ scores).square().sum(1).mean()
        t = bisected(values, lambda t: (1 / (values + t)).sum() > trace)
        linear = mean + gaussian.filtered(u, lambda each: each)
        variance = (t * u).square().mean(1, True) / (t / (values + t)).mean()
        damping = AdaptiveDamping(torch.full_like(variance, 0.5), 0 * u)
        return uvamp.State(linear, uvamp.Message(linear + t * u, variance), linear).keeping(damping)


@torch.no_grad()
def run(net, case):
    net = uvamp.VAMP(None, net) if isinstance(net, uvamp.Denoiser) else net
    y = as_tensor(build(case["y"]))
    y = y.float() if case["single"] else y
    return net.trace(y, build(case.get("operator")), case.get("noise_variance")).estimates[-1]


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*/*.safetensors")), ids=lambda p: p.stem)
def test_a_released_file_gives_its_output(path, monkeypatch):
    net = uvamp.load(path)
    if path.stem == "stationary-prior":
        monkeypatch.setattr(type(net), "start", lambda *_: SimulatedStart(net.model.gaussian))
    estimate = run(net, net.recipe)
    expected = as_tensor(build(net.recipe["estimate"])).to(estimate.dtype)
    tolerance = 1e-3 if net.recipe["single"] else 1e-5
    torch.testing.assert_close(estimate, expected, atol=tolerance, rtol=0)


def test_a_factored_error_map_opens_whole_and_is_saved_again(tmp_path):
    old = uvamp.load(FOLDER / "version-2/image-error-map.safetensors")
    uvamp.save(old, tmp_path / "again.safetensors")
    net, case = uvamp.load(tmp_path / "again.safetensors"), old.recipe
    solution = net.run(net.make_problem(torch.tensor(case["y"]), build(case["operator"])))
    # The stored variances are those of version 2's assess, which agree to about 1 dB.
    ratio = net.error_estimate(solution).variance / torch.tensor(case["variance"])
    assert 0.75 < ratio.min() <= ratio.max() < 1.25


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
