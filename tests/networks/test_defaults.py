"""Under default settings a network suits its matrix, and says when it has failed."""

import threading
import warnings

import pytest
import torch

import unrolled_vamp as uvamp
from tests.problems import NOISE, SPARSE, draw, error_db
from unrolled_vamp.core.messages import Bounds

A = uvamp.IIDGaussian(125, 250).sample()
UNEVEN = A * torch.logspace(0, 1, 250)
ZEROS_AND_ONES = (A > 0).double()


def test_uneven_columns_are_balanced_wherever_the_matrix_is_given(tmp_path):
    _, x, y = draw(UNEVEN, count=12, noise_variance=4e-4)
    own, any_matrix = uvamp.VAMP(UNEVEN, SPARSE, 4e-4), uvamp.VAMP(None, SPARSE, 4e-4)
    assert error_db(own(y), x).median() < -35
    uvamp.save(own, tmp_path / "net.safetensors")
    torch.testing.assert_close(uvamp.load(tmp_path / "net.safetensors")(y), own(y))
    for matrix in (
        UNEVEN,
        uvamp.Dense(UNEVEN),
        UNEVEN.expand(12, -1, -1),
        UNEVEN.clone().requires_grad_(),
    ):
        torch.testing.assert_close(any_matrix(y, matrix), own(y))
    textbook = uvamp.VAMP(UNEVEN, SPARSE, 4e-4, balance=False).trace(y).estimates[-1]
    assert error_db(textbook, x).median() > -25
    predicted = uvamp.state_evolution(own, SPARSE).nmse_db[-1]
    _, x, y = draw(UNEVEN, count=300, noise_variance=4e-4)
    assert abs(predicted - error_db(own(y), x).median()) < 1


def test_an_even_matrix_is_not_balanced_for_its_neighbour_in_a_batch():
    _, _, y = draw(A, count=2)
    net = uvamp.VAMP(None, SPARSE, NOISE, depth=4)
    beside = net.trace(y, torch.stack([A, UNEVEN])).estimates[-1, 0]
    torch.testing.assert_close(beside, net(y[0], A))


@pytest.mark.parametrize("shape", [(4, 8), (20, 40), (3, 100), (100, 30), (64, 64), (100, 200)])
def test_random_matrices_keep_the_textbook(shape):
    for seed in range(40):
        for ensemble in (uvamp.IIDGaussian(*shape), uvamp.Haar(*shape, 1), uvamp.Haar(*shape, 1e6)):
            operator = uvamp.Dense(ensemble.sample(seed))
            assert operator.balanced() is operator


def test_a_run_that_diverges_says_so_when_its_matrix_comes_at_the_call():
    _, _, y = draw(ZEROS_AND_ONES)
    net = uvamp.AMP(None, SPARSE)
    with pytest.warns(UserWarning, match="diverged or oscillates on 3 of 3"):
        net(y, ZEROS_AND_ONES)
    assert net.trace(y, ZEROS_AND_ONES).diverged[-1].all()
    assert not uvamp.assess(net, y, ZEROS_AND_ONES).reliable.any()


def test_a_run_that_oscillates_is_flagged_at_either_end_of_its_swing():
    generator = torch.Generator().manual_seed(0)
    factor, rest = (
        torch.randn(80, 1, generator=generator),
        torch.randn(80, 800, generator=generator),
    )
    X = factor + 0.5 * rest
    labels = (X[:, 0] > 0).float()
    prior = uvamp.BernoulliGaussian(0.01, 1.0)
    for depth in (19, 20):
        net = uvamp.GeneralizedVAMP(X, prior, uvamp.Probit(), depth)
        trace = net.trace(labels)
        fitted = ((X @ trace.estimates[-1] > 0) == labels).float().mean()
        assert fitted > 0.75 or (trace.diverged[-1] and not uvamp.assess(net, labels).reliable)


@pytest.mark.parametrize("depth", [1, 2, 3, 4, 10])
def test_a_healthy_run_says_nothing(depth):
    _, _, y = draw(uvamp.IIDGaussian(250, 500), count=100)
    ensemble = uvamp.IIDGaussian(250, 500)
    with warnings.catch_warnings(action="error"):
        uvamp.VAMP(ensemble, SPARSE, NOISE, depth)(y)
        uvamp.AMP(ensemble, SPARSE, depth, damping=0.95)(y)
        uvamp.GeneralizedVAMP(ensemble, SPARSE, uvamp.Sign(), depth)(y > 0)


@pytest.mark.parametrize("likelihood", [uvamp.Outliers(0, 0.05, 2), uvamp.Clipping(0.7), None])
def test_the_precision_of_y_counts_as_noise(likelihood):
    _, x, z = draw(A, count=12, noise_variance=0)
    y = (likelihood or uvamp.GaussianNoise(0)).sample(z, 0).bfloat16()
    net = uvamp.VAMP(A, SPARSE, 0.0, 30, likelihood=likelihood)
    assert error_db(net(y).double(), x).median() < -40


def test_results_do_not_depend_on_the_matmul_setting(monkeypatch):
    _, x, y = draw(A, count=64, noise_variance=0)
    net = uvamp.VAMP(A, SPARSE, 0.0, depth=30)
    plain = torch.Tensor.__matmul__

    def rounded(left, right):  # as a GPU's tensor cores do
        if left.dtype == torch.float32:
            left, right = left.bfloat16().float(), right.bfloat16().float()
        return plain(left, right)

    monkeypatch.setattr(torch.Tensor, "__matmul__", rounded)
    torch.set_float32_matmul_precision("high")
    try:
        assert error_db(net(y.float()), x).median() < -110
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("network", [uvamp.AMP, uvamp.VAMP])
def test_state_evolution_refuses_a_denoiser_that_jumps_or_claims_a_wrong_divergence(network):
    class Boastful(uvamp.BernoulliGaussian):
        def forward(self, message):
            value, divergence = super().forward(message)
            return uvamp.Estimate(value, divergence / 2)

    hard = uvamp.ModuleDenoiser(lambda r, t: r * (r.abs() > 2.5 * t.sqrt()), separable=True)
    for denoiser in (hard, Boastful()):
        with pytest.raises(uvamp.OutsideTheory, match="true divergence"):
            uvamp.state_evolution(network(A, denoiser, depth=8), SPARSE, 1e-4)


def test_saving_keeps_what_assess_needs_and_refuses_edited_bounds(tmp_path):
    net, path = uvamp.load("lvamp"), tmp_path / "net.safetensors"
    uvamp.save(net, path, recipe={"note": "mine"})
    again = uvamp.load(path)
    assert again.recipe["note"] == "mine"
    assert "unlike" in uvamp.assess(again, 1000 * torch.ones(250)).reason
    net.layers[2].rule.bounds = Bounds(variance=(1e-3, 1.0))
    with pytest.raises(uvamp.InputError, match="Layer 3"):
        uvamp.save(net, path)


def test_loading_leaves_the_random_numbers_of_other_threads_alone():
    draws, done = [], threading.Event()

    def keep_drawing():
        while not done.wait(1e-3):
            draws.append(torch.rand((), dtype=torch.float64).item())

    torch.manual_seed(0)
    thread = threading.Thread(target=keep_drawing)
    thread.start()
    for name in ("mimo", "ecg", "image"):
        uvamp.load(name)
    done.set()
    thread.join()
    torch.manual_seed(0)
    assert draws == [torch.rand((), dtype=torch.float64).item() for _ in draws]


def test_a_numpy_matrix_follows_y_to_its_device():
    y = torch.empty(3, 125, device="meta")
    net = uvamp.VAMP(None, SPARSE, NOISE, depth=2).to("meta")
    assert net(y, A.numpy()).is_meta
