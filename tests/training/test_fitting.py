import functools

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import unrolled_vamp as uvamp
from tests.training.small import DATA, PRIOR, network, weights
from unrolled_vamp.core.errors import InputError
from unrolled_vamp.evaluation.measured import evaluate
from unrolled_vamp.training import (
    DataModule,
    Decorrelation,
    NetworkModule,
    PairData,
    PriorData,
    Reconstruction,
    SignalData,
    Stage,
    fit,
)
from unrolled_vamp.training.split import split_examples

QUICK = Stage(steps=30, batch_size=32, learning_rate=0.3)


def fresh_error_db(net, prior=PRIOR, noise_variance=1e-3):
    return evaluate(net, prior, noise_variance, count=500).nmse_db[-1]


@pytest.mark.parametrize("is_complex", [False, True])
def test_a_wrong_start_trains_to_the_level_of_matched_vamp(is_complex):
    net = network(is_complex=is_complex)
    matched = fresh_error_db(uvamp.VAMP(net.operator, PRIOR, 1e-3, 3))
    assert fresh_error_db(net) > matched + 5
    fit(net, DATA, Stage(steps=80, batch_size=64, learning_rate=0.2))
    assert fresh_error_db(net) < matched + 0.5


def test_the_folder_holds_the_best_model_its_recipe_and_curves(tmp_path):
    run = fit(network(), DATA, QUICK, folder=tmp_path, notes={"credit": "ours"})
    saved = uvamp.load(run.path)
    assert torch.equal(weights(saved), weights(run.network))
    assert saved.recipe["data"]["prior"]["density"] == 0.1
    assert saved.recipe["data"]["noise_variance"] == 1e-3
    assert saved.recipe["result"]["nmse_db"] == run.nmse_db
    assert saved.recipe["credit"] == "ours"
    measured, theory = (
        EventAccumulator(str(tmp_path / "logs" / name)).Reload()
        for name in ("measured", "state-evolution")
    )
    predicted = uvamp.state_evolution(saved, PRIOR, 1e-3).nmse_db[-1].item()
    assert measured.Scalars("nmse_db/layer_03")[-1].value == pytest.approx(run.nmse_db[-1])
    assert theory.Scalars("nmse_db/layer_03")[-1].value == pytest.approx(predicted)
    assert measured.Tags()["images"] == ["shrinkers"]


def test_a_seed_fixes_the_result_and_nothing_else_is_touched(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stage, before = Stage(steps=5, loss="denoising"), torch.get_rng_state()
    first, again, other = (weights(fit(network(), DATA, stage, seed=s).network) for s in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state()) and not list(tmp_path.iterdir())


class Backwards(Reconstruction):
    def __call__(self, network, batch, data):
        return -super().__call__(network, batch, data)


def test_the_untrained_model_is_saved_if_training_only_harms(tmp_path):
    run = fit(network(), DATA, Stage(steps=5, loss=Backwards()), folder=tmp_path)
    assert run.nmse_db == run.untrained_nmse_db
    assert not weights(uvamp.load(run.path)).any()


def test_ten_layers_on_a_tiny_noiseless_problem_are_no_worse_than_untrained():
    prior = uvamp.BernoulliGaussian(0.25)
    net = uvamp.VAMP(uvamp.IIDGaussian(30, 50), prior, 0.0, 10, learn=True)
    before = fresh_error_db(net, prior, 0.0)
    fit(net, PriorData(prior=prior, noise_variance=0), Stage(steps=60))
    assert weights(net).isfinite().all() and fresh_error_db(net, prior, 0.0) <= before


def test_batch_size_one_at_a_hundred_times_the_rate_saves_nothing_worse(tmp_path):
    net = uvamp.VAMP(uvamp.IIDGaussian(30, 50), PRIOR, 1e-3, 5, learn=True)
    before = fresh_error_db(net)
    run = fit(net, DATA, Stage(steps=60, batch_size=1, learning_rate=3.0), folder=tmp_path)
    assert fresh_error_db(uvamp.load(run.path)) <= before


def test_steps_that_are_not_finite_are_skipped_and_counted():
    factors = iter([1.0, float("nan"), float("inf")] * 10)

    class Unlucky(Reconstruction):
        def __call__(self, network, batch, data):
            return next(factors) * super().__call__(network, batch, data)

    run = fit(network(), DATA, Stage(steps=30, learning_rate=0.3, loss=Unlucky()))
    assert run.skipped == 20 and run.nmse_db[-1] < run.untrained_nmse_db[-1] - 1


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("layerwise", [[True], [True, True]]), ("greedy", [[True], [False, True]])],
)
def test_layer_by_layer_schedules_train_the_right_layers(schedule, expected):
    seen = []

    class Watching(Reconstruction):
        def __call__(self, network, batch, data):
            seen.append([layer.lmmse.noise.theta.requires_grad for layer in network.layers])
            return super().__call__(network, batch, data)

    net = network()
    fit(net, DATA, Stage(steps=10, learning_rate=0.3, schedule=schedule, depth=2, loss=Watching()))
    assert seen[::10] == expected
    assert weights(net.layers[1]).any() and not weights(net.layers[2]).any()
    assert net.depth == 3 and all(weight.requires_grad for weight in net.parameters())


def test_only_the_named_parameters_move():
    net = fit(network(), DATA, Stage(steps=3, only="noise")).network
    assert all(weight.any() == ("noise" in name) for name, weight in net.named_parameters())


def test_activation_checkpointing_runs_layers_twice_for_the_same_weights():
    results, calls = [], []
    for checkpointing in (False, True):
        net = network()
        net.layers[0].register_forward_pre_hook(lambda *_, c=checkpointing: calls.append(c))
        fit(net, DATA, Stage(steps=4), activation_checkpointing=checkpointing)
        results.append(weights(net))
    assert torch.equal(*results) and calls.count(True) == calls.count(False) + 4


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Nothing is compiled there.")
def test_compiled_layers_share_their_graphs_and_train_alike(monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    eager, compiled = (fit(network(6), DATA, Stage(steps=3), compile=c)[0] for c in (False, True))
    assert 1 <= len(graphs) <= 3 and weights(eager).any()
    torch.testing.assert_close(weights(compiled), weights(eager), atol=1e-4, rtol=0)


def test_examples_validate_on_signals_that_training_never_sees():
    data = SignalData(signals=np.arange(100.0)[:, None] * np.ones(50), noise_variance=0.25)
    net, generator = network(), torch.Generator().manual_seed(0)
    batch, (held_out,) = data.draw(net, 2000, generator), data.validation(net, generator)
    assert len(held_out.x) == 10
    assert sorted([*batch.x[:, 0].unique(), *held_out.x[:, 0]]) == list(range(100))
    assert (batch.y - net.operator(batch.x)).var().item() == pytest.approx(0.25, rel=0.03)


def test_measured_pairs_train_as_they_are():
    net = network()
    x, y, *_ = DATA.draw(net, 400, torch.Generator().manual_seed(0))
    run = fit(net, PairData(signals=x, measurements=y), QUICK)
    rows = split_examples(x).validation
    error = (net(y[rows]) - x[rows]).square().sum() / x[rows].square().sum()
    assert run.nmse_db[-1] == pytest.approx(10 * error.log10().item(), abs=1e-3)
    assert run.nmse_db[-1] < run.untrained_nmse_db[-1] - 3


@pytest.mark.parametrize("scale", [1.0, 7.0])
def test_the_decorrelation_loss_is_least_at_its_closed_form(scale):
    A = scale * uvamp.IIDGaussian(10, 20).sample()
    net = uvamp.AMP(A, uvamp.SoftThreshold(), 2, learn="matrices", tied="matrices").double()
    step = 1.0 if scale == 1 else 20 / A.square().sum()
    unit, change = step**0.5 * A, net.layers[0].matrices.change
    solved = torch.linalg.solve(unit @ unit.T + 0.01 * torch.eye(10), unit)
    b = solved * 31 / (1 + 30 * (solved * unit).sum(0))
    change.theta.data = (b / step**0.5 - A) / change.unit
    Decorrelation()(net, DATA.draw(net, 1, torch.Generator()), DATA).backward()
    assert change.theta.grad.abs().max() < 1e-8


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_the_modules_work_in_a_users_own_trainer(tmp_path):
    net = network()
    before = fresh_error_db(net)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, default_root_dir=tmp_path, enable_progress_bar=False
    )
    data = DataModule(net, DATA, batch_size=32, steps=15)
    trainer.fit(NetworkModule(net, Stage(learning_rate=0.3)), data)
    assert trainer.global_step == 30 and fresh_error_db(net) < before - 3
    reported = trainer.validate(datamodule=data, verbose=False)[0]["val_nmse_db"]
    assert reported == pytest.approx(fresh_error_db(net), abs=1.5)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("clipping", [None, "norm", "value"])
def test_mixed_precision_trains_as_full_precision_does(clipping):
    def trained(**precision):
        factors = iter([1.0, float("nan"), 1.0] * 2)

        class Unlucky(Reconstruction):
            def __call__(self, network, batch, data):
                return next(factors) * super().__call__(network, batch, data)

        module = NetworkModule(network(2), Stage(loss=Unlucky()))
        lightning.Trainer(
            accelerator="cpu",
            max_epochs=1,
            barebones=True,
            gradient_clip_val=clipping and 0.1,
            gradient_clip_algorithm=clipping,
            **precision,
        ).fit(module, DataModule(module.network, DATA, batch_size=8, steps=6))
        assert module.skipped == 2
        return weights(module.network)

    # On a CPU, Lightning turns precision="16-mixed" into bfloat16, so this is built by hand.
    scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    full = trained()
    assert full.abs().max() > 0.03
    for precision in ({"precision": "bf16-mixed"}, {"plugins": [scaled]}):
        torch.testing.assert_close(trained(**precision), full, atol=1e-4, rtol=0)


SIGNALS = np.ones((20, 50))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: (network(learn=False), DATA), "learn=True"),
        (lambda: (network(), SIGNALS), "SignalData"),
        (lambda: (uvamp.VAMP(None, PRIOR, 0.1, learn=True), DATA), "have a matrix"),
        (lambda: (network(), DATA, Stage(depth=4)), "has 3 layers"),
        (lambda: (network(), DATA, Stage(only="nois.")), "No trainable parameter has 'nois.'"),
        (lambda: (network(), DATA, Stage(steps=0)), "steps: must be greater"),
        (lambda: (network(), SignalData(signals=SIGNALS.T, noise_variance=0)), "transpose"),
        (lambda: (network(), SignalData(signals=SIGNALS * np.nan, noise_variance=0)), "holds nan"),
        (lambda: (network(), SignalData(signals=SIGNALS * 0, noise_variance=0)), "all zero"),
        (lambda: (network(), SignalData(signals=SIGNALS[0], noise_variance=0)), "at least 2"),
        (lambda: (network(), PairData(signals=SIGNALS, measurements=np.ones((9, 30)))), "pairs"),
        (lambda: (uvamp.VAMP(np.eye(4), torch.tanh, 0.1, learn=True), DATA), "cannot be saved"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(call, message, tmp_path):
    with pytest.raises(InputError, match=message):
        fit(*call(), folder=tmp_path / "run")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_trains_as_the_cpu_does():
    cpu, gpu = (fit(network(), DATA, QUICK, device=device) for device in ("cpu", "cuda"))
    assert gpu.nmse_db[-1] == pytest.approx(cpu.nmse_db[-1], abs=0.1)
    assert weights(gpu.network).is_cpu
