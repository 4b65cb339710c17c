import json

import pytest
import safetensors
import safetensors.torch
import torch

import unrolled_vamp as uvamp
from tests.problems import NOISE, SPARSE, draw, perturb
from unrolled_vamp.io.atomic import atomic_write
from unrolled_vamp.io.shipped import shipped_checkpoints

A, _, Y = draw(uvamp.IIDGaussian(20, 40))
EVERYTHING = ("denoiser", "noise", "damping", "matrices")


@uvamp.register
class Smoother(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.width = width
        self.filter = torch.nn.Conv1d(1, 1, width, padding="same")

    def forward(self, r):
        return self.filter(r[:, None])[:, 0]


@pytest.fixture
def path(tmp_path):
    uvamp.save(uvamp.VAMP(A, SPARSE, NOISE, depth=3), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("cast", [lambda net: net, torch.nn.Module.double, torch.nn.Module.float])
@pytest.mark.parametrize(
    "make",
    [
        lambda: uvamp.VAMP(A, SPARSE, NOISE, 3, learn=True, variance_bounds=(1e-9, float("inf"))),
        lambda: uvamp.VAMP((1j * A).conj(), uvamp.Spline(), 0, 3, learn=EVERYTHING, tied=True),
        lambda: uvamp.VAMP(A, uvamp.Discrete([1j, 0, -1]), NOISE, 3, learn=True, final_lmmse=True),
        lambda: uvamp.AMP(A, uvamp.PiecewiseLinear(), 3, learn=EVERYTHING, tied="matrices"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*diverged")  # The problem is tiny.
def test_round_trip_keeps_output_tying_and_recipe(make, cast, path):
    net = cast(perturb(make()))
    uvamp.save(net, path, recipe={"note": "mV [bold]"})
    loaded = uvamp.load(path)
    for y in (Y, Y.float()):
        assert torch.equal(loaded(y), net(y))
    assert [(name, w.requires_grad) for name, w in loaded.named_parameters()] == [
        (name, w.requires_grad) for name, w in net.named_parameters()
    ]
    assert loaded.recipe == {"note": "mV [bold]"}


@pytest.mark.filterwarnings("ignore:.*diverged")  # The problem is tiny.
def test_a_users_module_is_saved_once_registered(path):
    net = uvamp.VAMP(A, Smoother(3), NOISE, depth=2)
    uvamp.save(torch.compile(net), path)
    assert torch.equal(uvamp.load(path.parent)(Y.float()), net(Y.float()))
    with pytest.raises(uvamp.InputError, match="register"):
        uvamp.save(uvamp.VAMP(A, torch.nn.Tanh(), NOISE), path)
    assert uvamp.load(path).depth == 2


def test_a_network_that_would_load_differently_is_not_saved(path):
    net = uvamp.VAMP(A, SPARSE, NOISE, depth=3)
    net.layers[1].denoiser = uvamp.BernoulliGaussian(0.5)
    with pytest.raises(uvamp.InputError, match="Layer 2"):
        uvamp.save(net, path)
    with pytest.raises(uvamp.InputError, match="nan"):
        uvamp.save(perturb(uvamp.VAMP(A, SPARSE, NOISE, learn=True), torch.nan), path)


def rewrite(path, architecture=None, **changes):
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() | changes
    metadata["architecture"] = json.dumps(
        json.loads(metadata["architecture"]) | (architecture or {})
    )
    path.write_bytes(safetensors.torch.save(safetensors.torch.load(path.read_bytes()), metadata))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "no checkpoint"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-3] + b"\1\1\1"), "checksum"),
        (lambda path: torch.save({"a": 1}, path), "not a checkpoint"),
        (lambda path: safetensors.torch.save_file({"a": torch.ones(1)}, path), "not one that"),
        (lambda path: rewrite(path, format_version="99"), "version is 99"),
        (lambda path: rewrite(path, {"depth": 10**9}), "between 1 and 10,000"),
        (lambda path: rewrite(path, {"type": "os.system"}), "Unknown type"),
        (lambda path: rewrite(path, {"depth": 4}), "damaged"),
    ],
)
def test_a_bad_file_gets_one_message(path, damage, message):
    damage(path)
    with pytest.raises(uvamp.InputError, match=message):
        uvamp.load(path)


def test_an_interrupted_write_leaves_the_old_file(path):
    before = path.read_bytes()
    with pytest.raises(KeyboardInterrupt), atomic_write(path, overwrite=True) as temporary:
        temporary.write_bytes(b"half")
        raise KeyboardInterrupt
    with pytest.raises(uvamp.InputError, match="already exists"):
        uvamp.save(uvamp.load(path), path, overwrite=False)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == before


@pytest.mark.parametrize("name", ["lvamp", "lamp", "ecg", "image", "mimo"])
def test_shipped_checkpoints_are_small_and_carry_their_recipe(name):
    assert shipped_checkpoints()[name].stat().st_size < (4e6 if name == "image" else 2e6)
    assert uvamp.load(name).recipe["stages"]
