import json

import numpy as np
import pytest
import scipy.signal
import torch

import unrolled_vamp as uvamp
from unrolled_vamp.cli.app import main
from unrolled_vamp.evaluation.measured import nmse_db
from unrolled_vamp.theory.baselines import best_linear

N, NOISE = 96, 1e-3


def pulses(count, seed):
    """Smooth bumps at random places: nearby entries correlate, and no Gaussian fits."""
    spikes = uvamp.BernoulliGaussian(0.04).sample((count, N + 8), generator=seed).numpy()
    return torch.tensor(scipy.signal.lfilter(np.hanning(7), 1, spikes)[:, 8:]).float()


def wandering(count, seed, length=32):
    noise = np.random.default_rng(seed).normal(size=(count, length + 50))
    return torch.tensor(2 + scipy.signal.lfilter([1], [1, -0.9], noise)[:, 50:]).float()


def sparse(count, seed, dtype=torch.float32):
    return uvamp.BernoulliGaussian(0.1).sample((count, N), seed, dtype)


def gaussian(rows, columns=N, **options):
    matrix = uvamp.IIDGaussian(rows, columns, **options).sample(0)
    return matrix.to(torch.complex64 if matrix.is_complex() else torch.float32)


def measured(A, x, noise=NOISE):
    return uvamp.GaussianNoise(noise).sample(x.to(A.dtype) @ A.T, torch.manual_seed(0))


@pytest.fixture(scope="module")
def neural():
    prior = uvamp.learn_prior(pulses(1500, 0), steps=250, progress=False)
    assert prior.recipe["choice"] == "CNN"
    return prior


@pytest.fixture(scope="module")
def linear():
    prior = uvamp.learn_prior(wandering(600, 0), steps=1, progress=False)
    assert prior.recipe["choice"] == "linear estimator"
    return prior


@pytest.fixture(scope="module")
def scalar():
    prior = uvamp.learn_prior(sparse(200, 0), progress=False)
    assert prior.recipe["choice"] == "scalar prior"
    return prior


@pytest.mark.parametrize("rows", [32, 56])
def test_one_neural_prior_serves_any_matrix_and_is_predicted(neural, rows):
    A, x = gaussian(rows), pulses(150, 1)
    net, y = uvamp.VAMP(A, neural, NOISE), measured(A, x)
    result, linear = uvamp.assess(net, y), best_linear(A, y, NOISE, pulses(1500, 0))
    error = nmse_db(result.estimate, x)
    assert error < nmse_db(linear, x) - 2
    assert float(uvamp.state_evolution(net, x).nmse_db[-1]) == pytest.approx(error, abs=1.5)
    assert 0.9 < ((result.estimate - x).square() < 1.96**2 * result.variance).float().mean() < 0.995


@pytest.mark.parametrize("gain", [0.1, 10])
@pytest.mark.parametrize("kind", ["neural", "scalar"])
def test_louder_and_quieter_signals_are_no_worse_than_linear(kind, gain, request):
    draw, A = {"neural": pulses, "scalar": sparse}[kind], gaussian(48)
    x, noise = gain * draw(60, 1), gain**2 * NOISE
    y = measured(A, x, noise)
    estimate = uvamp.VAMP(A, request.getfixturevalue(kind), noise)(y).detach()
    assert nmse_db(estimate, x) < nmse_db(best_linear(A, y, noise, gain * draw(1500, 0)), x)


def test_an_unknown_noise_level_is_found(neural):
    A, x = gaussian(56), pulses(80, 1)
    y = measured(A, x)
    found = uvamp.reconstruct(A, y, prior=neural)
    assert nmse_db(found.estimate, x) < nmse_db(uvamp.VAMP(A, neural, NOISE)(y).detach(), x) + 1
    assert NOISE / 3 < found.noise_variance.median() < 3 * NOISE
    low, high = found.interval()
    assert ((low <= x) & (x <= high)).float().mean() > 0.85


def test_plain_sampling_is_stable_and_outside_the_theory(neural):
    A, x = torch.eye(N)[torch.randperm(N, generator=torch.manual_seed(0))[:48]], pulses(40, 1)
    net = uvamp.VAMP(A, neural, NOISE)
    result = uvamp.assess(net, measured(A, x))
    assert nmse_db(result.estimate, x) < -5 and not result.reliable.any()
    with pytest.raises(uvamp.OutsideTheory):
        uvamp.state_evolution(net, x)


def test_signals_unlike_the_examples_do_not_run_away(neural):
    A, x = gaussian(32), 3 * torch.randn(200, N, generator=torch.manual_seed(0)) ** 3
    result = uvamp.assess(uvamp.VAMP(A, neural, NOISE), measured(A, x))
    assert nmse_db(result.estimate, x) < 6 and not result.reliable.any()


def test_the_gaussian_is_exact_and_predicted_by_simulation(linear):
    A, x = gaussian(12, 32).double(), wandering(400, 1).double()
    net, model = uvamp.VAMP(A, linear, NOISE).double(), linear.model
    covariance = model.covariances_times(torch.eye(32, dtype=torch.float64))[0].numpy()
    mean, a, y = model.means.value[0].numpy(), A.numpy(), measured(A, x)
    gain = covariance @ a.T @ np.linalg.inv(a @ covariance @ a.T + NOISE * np.eye(12))
    np.testing.assert_allclose(net(y), mean + (y.numpy() - a @ mean) @ gain.T, atol=1e-6)
    prediction = uvamp.state_evolution(net, x)
    assert prediction.method == "simulation" and "simulation" in repr(prediction)
    assert prediction.divergences.isnan().all() and prediction.true_variances.isnan().all()
    expected = np.trace(covariance - gain @ a @ covariance) / 32
    assert float(prediction.mse[-1]) == pytest.approx(expected, rel=0.15)
    assert float(uvamp.assess(net, y).variance.mean()) == pytest.approx(expected, rel=0.2)


def test_complex_examples():
    x, A = sparse(140, 0, torch.complex64), gaussian(48, is_complex=True)
    net = uvamp.VAMP(A, uvamp.learn_prior(1e-6 * x[40:], progress=False), 1e-12 * NOISE)
    assert nmse_db(1e6 * net(1e-6 * measured(A, x[:40])).detach(), x[:40]) < -20


@pytest.mark.parametrize("kind", ["neural", "linear", "scalar"])
def test_a_prior_saves_loads_and_maps_over_a_batch(kind, request, tmp_path):
    prior = request.getfixturevalue(kind)
    uvamp.save(prior, tmp_path / "prior.safetensors")
    loaded, A = uvamp.load(tmp_path / "prior.safetensors"), gaussian(20, prior.length)
    y = measured(A, pulses(3, 1)[:, : prior.length])
    net = uvamp.VAMP(A, loaded, NOISE, depth=2)
    assert loaded.recipe["choice"] == prior.recipe["choice"]
    torch.testing.assert_close(net(y), uvamp.VAMP(A, prior, NOISE, depth=2)(y))
    torch.testing.assert_close(torch.vmap(net)(y), net(y), atol=1e-3, rtol=1e-3)


def test_a_neural_prior_exports_inside_a_network(neural, tmp_path):
    net, y = uvamp.VAMP(gaussian(32), neural, NOISE, depth=1), measured(gaussian(32), pulses(3, 1))
    uvamp.export(net, tmp_path / "net.pt2")
    program = torch.export.load(tmp_path / "net.pt2").module()
    torch.testing.assert_close(program(y), net(y), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("draw", "choice"), [(sparse, "scalar prior"), (wandering, "linear")])
def test_measurements_alone_teach_nearly_as_much_as_examples(draw, choice, scalar, linear):
    x, unseen, supervised = draw(200, 0), draw(100, 1), scalar if draw is sparse else linear
    A = gaussian(x.shape[1] // 2, x.shape[1])
    blind = uvamp.learn_prior(
        measurements=measured(A, x), operator=A, noise_variance=NOISE, steps=1, progress=False
    )
    own, best = (
        nmse_db(uvamp.VAMP(A, prior, NOISE)(measured(A, unseen)).detach(), unseen)
        for prior in (blind, supervised)
    )
    assert choice in blind.recipe["choice"] and own < best + 1
    assert blind.recipe["result"]["nmse_db"][-1] == pytest.approx(own, abs=2.5)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"examples": np.ones((2, 8)).cumsum(0)}, "at least 3"),
        ({"examples": np.full((9, 8), np.nan)}, "nan"),
        ({"examples": np.arange(50.0)}, "windows"),
        ({"examples": np.ma.masked_greater(np.eye(8), 0.5)}, "masked"),
        ({"examples": list(np.ma.masked_greater(np.eye(8), 0.5))}, "masked"),
        ({"measurements": np.ma.masked_less(np.eye(12), 1), "operator": gaussian(12)}, "masked"),
        ({"examples": np.ones((5, 2, 2, 2, 2))}, "channels=True"),
        ({"examples": np.eye(8), "window": 4}, "go together"),
        ({"recording": np.arange(50.0), "window": 32}, "shorter window"),
        ({"examples": np.eye(8), "operator": np.eye(8)}, "either examples alone"),
        ({"measurements": wandering(50, 0)[:, ::2], "operator": np.eye(32)[::2]}, "subsampling"),
        ({"measurements": np.eye(3, 8), "operator": gaussian(8)}, "at least 10"),
    ],
)
def test_mistakes_are_named(arguments, words):
    with pytest.raises(uvamp.InputError, match=words):
        uvamp.learn_prior(**arguments, progress=False)


def test_a_matrix_of_another_length_and_a_prior_as_truth_are_refused(neural):
    with pytest.raises(uvamp.InputError, match="length 96"):
        uvamp.VAMP(gaussian(20, 64), neural, NOISE)
    with pytest.raises(uvamp.InputError, match="cannot draw signals"):
        uvamp.state_evolution(uvamp.VAMP(gaussian(20), neural, NOISE), neural)


def test_the_commands_learn_check_design_and_use_a_prior(tmp_path, monkeypatch, capsys):
    def run(words):
        with pytest.raises(SystemExit, match="0"):
            main(words.split())
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    A, x = gaussian(16, 32), wandering(300, 0)
    for name, array in {"A": A, "x": x, "columns": x.T, "y": measured(A, x)}.items():
        np.save(name, array.numpy())
    assert "linear estimator" in run("train --signals x.npy --steps 1 --out prior")
    run("train --signals x.npy --steps 1 --out prior --resume")
    run("train --signals columns.npy --layout columns --steps 1 --out same")
    assert uvamp.load("same").recipe["result"] == uvamp.load("prior").recipe["result"]
    assert "predicted NMSE" in run(
        "train --matrix A.npy --measurements y.npy --steps 1 --out blind"
    )

    given = f"--signals x.npy --noise-variance {NOISE} --json"
    checked = json.loads(run(f"evaluate prior --matrix A.npy {given}"))
    assert checked["prediction_method"] == "simulation"
    design = json.loads(run(f"predict prior {given} --target-db -15"))
    errors, fewest = design["nmse_db_by_measurements"], design["fewest_measurements"]
    assert errors[str(fewest)] <= -15 < errors[str(fewest - 1)]
    for model in ("prior", "blind"):
        run(f"reconstruct y.npy --model {model} --matrix A.npy --out {model}.npy")
        error = nmse_db(torch.tensor(np.load(f"{model}.npy")), x)
        assert error == pytest.approx(checked["nmse_db"][-1], abs=1)


@pytest.mark.parametrize("kind", ["neural", "linear", "scalar"])
def test_an_empty_batch_gives_no_estimates(kind, request):
    prior = request.getfixturevalue(kind)
    A, y = gaussian(20, prior.length), torch.zeros(0, 20)
    net = uvamp.VAMP(A, prior, NOISE, depth=2)
    assert net(y).shape == uvamp.assess(net, y).variance.shape == (0, prior.length)
    assert net(y.expand(3, 0, 20)).shape == (3, 0, prior.length)
    assert uvamp.reconstruct(A, y, prior=prior).estimate.shape == (0, prior.length)


@pytest.mark.parametrize("kind", ["neural", "linear", "scalar"])
def test_autocast_changes_nothing(kind, request):
    prior = request.getfixturevalue(kind)
    A = gaussian(20, prior.length)
    y = measured(A, pulses(3, 1)[:, : prior.length])

    def results():
        net = uvamp.VAMP(A, prior, NOISE, depth=2)
        return net(y), uvamp.assess(net, y).variance

    with torch.autocast("cpu"):
        under_autocast = results()
    torch.testing.assert_close(under_autocast, results(), rtol=1e-5, atol=0)


def test_learning_under_autocast_gives_the_same_prior(linear):
    with torch.autocast("cpu"):
        prior = uvamp.learn_prior(wandering(600, 0), steps=1, progress=False)
    assert prior.recipe["result"]["nmse_db"] == linear.recipe["result"]["nmse_db"]


def test_examples_with_an_operator_give_the_prior_of_its_network():
    A, x = gaussian(6, 12), wandering(60, 0, length=12)
    prior = uvamp.learn_prior(x, operator=A, noise_variance=NOISE, progress=False)
    net = uvamp.train_automatically(A, x, NOISE, progress=False).network
    torch.testing.assert_close(uvamp.VAMP(A, prior, NOISE)(x @ A.T), net(x @ A.T))
