import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp
from tests.training.small import network, weights
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.evaluation.measured import evaluate
from unrolled_vamp.training import Stage, read_recipe
from unrolled_vamp.training.recipes.changes import Changes
from unrolled_vamp.training.sections import without_unset

TEXT = """\
model:
  type: VAMP
  operator: {type: IIDGaussian, rows: 30, columns: 50}
  denoiser: &prior {type: BernoulliGaussian, density: 0.1}
  noise_variance: 1e-2
  depth: 2
  learn: true
data: {kind: prior, prior: *prior, noise_variance: 1e-2}
stages:
  - {steps: 2, learning_rate: 0.05}
"""


@pytest.fixture
def read(tmp_path):
    def read(text, changes=None, encoding="utf-8"):
        (tmp_path / "recipe.yaml").write_bytes(text.encode(encoding))
        return read_recipe(tmp_path / "recipe.yaml", changes)

    return read


@pytest.mark.parametrize(
    "number", ["1e-2", "1E-2", "1.e-2", ".01", "+0.1e-1", "0.0001e2", "'1e-2'"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_numbers_and_encodings_as_people_type_them(read, number, encoding):
    text = TEXT.replace("1e-2", number).replace("steps: 2", "steps: 1e3").replace("\n", "\r\n")
    recipe = read(text, encoding=encoding)
    assert recipe.network().noise_variance == recipe.data.noise_variance == 0.01
    assert recipe.stages[0].steps == 1000


def test_a_leading_zero_does_not_make_a_number_octal(read):
    assert read(TEXT.replace("depth: 2", "depth: 010")).network().depth == 10


ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("learning_rate", "learning-rate", "stages: item 1: .*Did you mean 'learning_rate'"),
        ("stages", "Stages", "Did you mean 'stages'"),
        ("kind: prior", "kind: priors", "data: unknown kind 'priors'. Did you mean 'prior'"),
        ("kind: prior, ", "", "'kind' is missing"),
        (", noise_variance: 1e-2", "", "data: noise_variance: this key is required"),
        (", noise_variance: 1e-2", ", noise_variance: -1", "noise_variance: must be greater"),
        ("0.05", ".nan", "learning_rate: must be a finite number"),
        ("0.05", "0,05", "decimal point"),
        ("steps: 2", "steps:2", "space after the colon"),
        ("steps: 2", "steps: true", "steps: .*not True"),
        ("depth", "dept", "model: .*'dept'"),
        ("depth: 2", "depth: 1000000000", "depth must be between"),
        ("density: 0.1", "density: 1.5", "data: prior: density must be at most 1"),
        ("depth: 2", "depth: 2\n  depth: 3", "line 7: 'depth' is given twice"),
        ("  depth", "\tdepth", "line 6: "),
        ("type: VAMP", "type: os.system", "os.system"),
        ("type: VAMP", "type: !!python/object/apply:os.getcwd []", "line 2: could not determine"),
        ("stages:", "loop: &loop [*loop]\nstages:", "refers to itself"),
        ("stages:", ALIASES + "stages:", "aliases expand"),
        (TEXT, "", "needs the keys model and data"),
    ],
    ids=lambda text: text[:24],
)
def test_mistakes_are_named(read, old, new, message):
    with pytest.raises(InputError, match=message):
        read(TEXT.replace(old, new)).network()


def test_changes_replace_the_matrix_the_signals_and_the_noise(read, tmp_path):
    np.save(tmp_path / "A.npy", np.eye(4, 6))
    np.save(tmp_path / "x.npy", np.arange(60.0).reshape(10, 6).T)
    files = {"matrix": str(tmp_path / "A.npy"), "signals": str(tmp_path / "x.npy")}
    recipe = read(TEXT, Changes(**files, noise_variance=0.0, depth=5, steps=7))
    net = recipe.network()
    (batch,) = recipe.data.validation(net, torch.Generator())
    assert (net.depth, net.noise_variance, recipe.stages[0].steps) == (5, 0.0, 7)
    assert batch.y.tolist() == [[54, 55, 56, 57]]


def test_a_recipe_trains_on_from_a_checkpoint(read, tmp_path):
    uvamp.save(network(), tmp_path / "start.safetensors")
    model = f"model: {{checkpoint: {tmp_path / 'start.safetensors'}}}\n"
    net = read(model + TEXT[TEXT.index("data:") :].replace("*prior", "{type: Gaussian}")).train()[0]
    assert net.depth == 3 and weights(net).any()


@pytest.mark.parametrize(("name", "limit_db"), [("lvamp", -45), ("lamp", -44)])
def test_shipped_checkpoints_meet_their_figures_and_come_from_their_recipes(name, limit_db):
    net, recipe = uvamp.load(name), read_recipe(name)
    assert [Stage(**stage) for stage in net.recipe["stages"]] == list(recipe.stages)
    assert without_unset(net.recipe["data"]) == without_unset(recipe.data.describe())
    assert evaluate(net, recipe.data.prior, 2e-5).nmse_db[-1] < limit_db


@pytest.mark.parametrize("name", ["lamp-soft", "noiseless"])
def test_the_other_sparse_recipes_name_real_parameters(name):
    recipe = read_recipe(name)
    net = recipe.network()
    assert all(stage.parameter_groups(net) for stage in recipe.stages)


def test_the_checkpoint_carries_the_notes_of_its_recipe(read, tmp_path):
    read(TEXT + "notes: {credit: A. Author}\n").train(folder=tmp_path / "run", progress=False)
    assert uvamp.load(tmp_path / "run").recipe["notes"] == {"credit": "A. Author"}
