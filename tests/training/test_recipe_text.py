import pytest
from torch import nn

import unrolled_vamp as uvamp
from unrolled_vamp.core import registry
from unrolled_vamp.io.arrays import write_array
from unrolled_vamp.training import read_recipe
from unrolled_vamp.training.recipes.yaml_text import read_tree
from unrolled_vamp.training.sections import build


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "recipe.yaml").write_text(text)
        return read_tree(tmp_path / "recipe.yaml")

    return read


@pytest.mark.parametrize(
    ("text", "number"),
    [("-010", -10), ("-.5", -0.5), ("08", 8), ("1e-2", 0.01), ("1_000", 1000), ("+.5e+1", 5.0)],
)
def test_numbers_are_those_of_yaml_1_2(read, text, number):
    assert repr(read(f"a: {text}")["a"]) == repr(number)


def test_merged_parts_are_copies_and_may_not_repeat_a_key(read):
    tree = read("a: &a {x: {y: 1}, z: 2}\nb: {<<: *a, z: 3}")
    assert tree["b"] == {"x": {"y": 1}, "z": 3} and tree["b"]["x"] is not tree["a"]["x"]
    with pytest.raises(uvamp.InputError, match="line 2: 'z' is given twice"):
        read("a: &a {x: 1}\nb: {<<: *a, z: 3, z: 4}")


def test_merge_keys_count_against_the_limit(read):
    merges = "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60))
    with pytest.raises(uvamp.InputError, match="aliases expand"):
        read("a0: &a0 {x: 1}\n" + merges)


@pytest.mark.parametrize(
    ("learn", "learns"), [("yes", True), ("On", True), ("no", False), ("'false'", False)]
)
def test_a_model_is_read_as_meant(read, learn, learns):
    text = f"""
        type: vamp
        operator: {{type: IIDGaussian, rows: "3", columns: 5}}
        denoiser: {{type: BernoulliGaussian, density: ".5"}}
        noise_variance: "1e-2"
        depth: "10"
        learn: {learn}
    """
    net = build(read(text))
    assert (net.depth, net.noise_variance, net.operator.rows) == (10, 0.01, 3)
    assert any(weight.requires_grad for weight in net.parameters()) == learns


def test_an_argument_that_takes_text_keeps_it(monkeypatch):
    class Named(nn.Module):
        def __init__(self, name: str, size: float):
            super().__init__()
            self.name, self.size = name, size

    monkeypatch.setitem(registry.registered_types(), "Named", Named)
    part = build({"type": "Named", "name": "010", "size": ".5e3"})
    assert (part.name, part.size) == ("010", 500)


def test_a_tilde_in_any_path_is_the_home_folder(tmp_path, monkeypatch):
    home = tmp_path / "home"
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    monkeypatch.chdir(tmp_path)
    write_array("~/A.npy", uvamp.IIDGaussian(4, 8).sample())
    write_array("~/x.npy", uvamp.Gaussian().sample((20, 8), generator=0))
    rest = "data: {kind: signals, signals: ~/x.npy, noise_variance: 0.1}\nstages: {steps: 1}"
    model = "type: AMP, operator: {file: ~/A.npy}, denoiser: {type: Spline}, depth: 1, learn: true"
    (home / "first.yaml").write_text(f"model: {{{model}}}\n{rest}")
    (tmp_path / "~next.yaml").write_text(f"model: {{checkpoint: ~/run}}\n{rest}")
    read_recipe("~/first.yaml").train(folder="~/run", progress=False)
    assert read_recipe("~next.yaml").network().operator.columns == 8
    assert (home / "run/model.safetensors").is_file() and not (tmp_path / "~").exists()
