"""``evaluate``, ``predict`` and ``concentration``."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp
from tests.problems import NOISE, SPARSE, draw
from unrolled_vamp import evaluate
from unrolled_vamp.denoisers.vector_mixture import VectorMixture
from unrolled_vamp.evaluation.measured import NORMAL_SCORES
from unrolled_vamp.operators.matrices.real_dense import RealDense

IID = uvamp.IIDGaussian(250, 500)


@pytest.fixture
def run(command_line):
    uvamp.save(uvamp.VAMP(IID, SPARSE, NOISE, depth=3), "vamp.safetensors")
    uvamp.save(uvamp.Detector(uvamp.QAM(4), depth=1), "detector.safetensors")
    return command_line


def test_evaluate_draws_the_band_and_runs_the_baselines(run):
    uvamp.save(uvamp.FISTA(IID, 0.2, depth=7), "$x^$.safetensors")
    names = "ista", "FISTA", "no-onsager", "no-onsager-fresh", "$x^$.safetensors"
    code, out, _ = run("evaluate vamp.safetensors --json --baseline " + " --baseline ".join(names))
    result = json.loads(out)
    assert code == 0 and Path(result["plot"]).is_file()
    assert result["median_nmse_db"] == pytest.approx(result["predicted_nmse_db"], abs=0.6)
    assert result["within_band"] == pytest.approx([0.95] * 3, abs=0.03)
    assert result["input_quantiles"][-1] == pytest.approx(NORMAL_SCORES.tolist(), abs=0.2)
    last = [result["baselines_db"][name][-1] for name in names]
    assert result["nmse_db"][-1] < last[3] < last[2] and last[4] < last[1] < last[0] < 0
    assert result["best_linear_db"] == pytest.approx(-3.0, abs=0.1)


def test_outside_the_theory_shows_the_curve_and_the_reason(run):
    uvamp.save(uvamp.VAMP(torch.eye(200)[:100], SPARSE, NOISE, depth=3), "rows.safetensors")
    code, out, _ = run("evaluate rows.safetensors --count 20")
    assert code == 0 and "median" in out and "does not mix" in out
    assert "in band" not in out and Path("evaluation.png").is_file()


def test_given_signals_are_predicted_from_themselves(run):
    _, x, y = draw(IID, count=300)
    np.save("x.npy", x.T), np.save("y.npy", y)
    result = json.loads(
        run("evaluate vamp.safetensors --signals x.npy --measurements y.npy --json")[1]
    )
    assert result["nmse_db"] == pytest.approx(result["predicted_nmse_db"], abs=0.7)
    assert result["band_db"] is None


@pytest.mark.parametrize("is_complex", [False, True])
def test_the_error_bars_of_an_exact_posterior_hold_what_they_claim(is_complex):
    prior, matrix = uvamp.Gaussian(), uvamp.IIDGaussian(50, 100, is_complex=is_complex)
    result = evaluate(uvamp.VAMP(matrix, prior, 0.01, depth=2), prior, count=200)
    assert list(result.coverage.values()) == pytest.approx(list(result.coverage), abs=0.02)
    assert result.claimed_nmse_db == pytest.approx(result.nmse_db[-1], abs=0.3)
    x, estimate, low, high = np.transpose(result.shown, (1, 0, 2))
    assert ((low < estimate) & (estimate < high)).all()
    best, _, worst = ((estimate - x) ** 2).sum(1) / (x**2).sum(1)
    assert best < 10 ** (result.median_nmse_db[-1] / 10) < worst


def test_coverage_shows_an_error_that_the_measurements_cannot():
    prior, A = uvamp.Gaussian(), uvamp.RowOrthogonal(50, 100).sample()
    x = prior.sample((50, 100), 0, torch.float64)
    x = 10 * x - 9 * x @ A.T @ A / 2  # The part that A does not see is ten times as large.
    result = evaluate(uvamp.VAMP(A, prior, 1e-4, depth=1), x)
    assert result.coverage[0.95] == pytest.approx(0.155, abs=0.03)  # P(|Z| < 0.196)
    assert result.claimed_nmse_db == pytest.approx(result.nmse_db[-1] - 20, abs=1)


def test_evaluate_prints_the_coverage_only_for_a_network_with_error_bars(run):
    uvamp.save(uvamp.FISTA(IID, 0.2, depth=2), "fista.safetensors")
    options = "--count 20 --density 0.1 --noise-variance 2e-5"
    assert "95% band holds" in run(f"evaluate vamp.safetensors {options}")[1]
    result = json.loads(run(f"evaluate fista.safetensors {options} --json")[1])
    assert result["coverage"] is None and "shown" not in result


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_a_learned_prior_gives_the_wiener_estimate_of_its_examples(dtype):
    generator = torch.Generator().manual_seed(0)
    means, factors, A = (
        torch.randn(shape, generator=generator, dtype=dtype)
        for shape in ((2, 8), (2, 8, 3), (4, 8))
    )
    mixture = VectorMixture.from_covariances([0.3, 0.7], means, factors @ factors.mH)
    net, x = uvamp.VAMP(A, mixture, 0.01), mixture.sample(12, 1)
    expected = evaluate(net, x, examples=mixture.sample(100_000, 2)).best_linear_db
    assert evaluate(net, x).best_linear_db == pytest.approx(expected, abs=0.05)


def test_outliers_that_the_theory_does_not_know_show_as_a_gap():
    A, net = IID.sample(), uvamp.VAMP(IID, SPARSE, NOISE, depth=3)
    x = SPARSE.sample((100, 500), 0, torch.float64)
    result = evaluate(net, x, measurements=x @ A.T + torch.eye(100, 250))
    assert result.nmse_db[-1] > result.predicted_nmse_db[-1] + 5


def test_real_signals_under_a_complex_matrix_count_twice():
    A = uvamp.IIDGaussian(50, 200, is_complex=True).sample()
    result = evaluate(uvamp.VAMP(RealDense(A), SPARSE, 1e-3, depth=3), SPARSE, count=400)
    assert result.median_nmse_db == pytest.approx(result.predicted_nmse_db, abs=0.6)
    assert result.within_band == pytest.approx([0.95] * 3, abs=0.04)
    assert result.known_support_db < -28


def test_generalized_vamp_is_evaluated_through_its_likelihood():
    net = uvamp.GeneralizedVAMP(uvamp.IIDGaussian(400, 200), SPARSE, uvamp.Quantizer(3, 0.1), 3)
    result = evaluate(net, SPARSE, count=100)
    assert result.median_nmse_db == pytest.approx(result.predicted_nmse_db, abs=1.0)
    assert result.diverged == 0 and result.best_linear_db is None


def test_predict_gives_the_known_curve_and_the_fewest_measurements(run):
    code, out, _ = run("predict --condition-number 100 --depth 3 --json")
    assert json.loads(out)["predicted_nmse_db"] == pytest.approx([-6.75, -12.51, -18.38], abs=0.02)
    code, out, _ = run("predict --algorithm AMP --depth 1 --target-db -4.2")
    assert code == 0 and "prediction-2.png" in out
    assert 240 < int(out.split("takes ")[1].split()[0]) < 260


@pytest.mark.parametrize(("rows", "region"), [(215, "impossible"), (250, "hard"), (350, "easy")])
def test_predict_says_whether_a_better_method_could_help(run, rows, region):
    command = f"predict --density 0.4 --noise-variance 1e-8 --rows {rows} --depth 1 --json"
    result = json.loads(run(command)[1])
    assert result["region"] == region
    assert (result["optimal_nmse_db"] < result["reached_nmse_db"]) == (region == "hard")


def test_predict_claims_no_limit_under_a_likelihood(run):
    uvamp.save(uvamp.VAMP(IID, SPARSE, depth=1, likelihood=uvamp.Logistic()), "bits.safetensors")
    result = json.loads(run("predict bits.safetensors --json")[1])
    assert result["region"] is None and result["predicted_nmse_db"][0] < 0


def test_concentration_reports_a_slope_for_each_layer(run):
    command = "concentration vamp.safetensors --sizes 256,1024 --trials 60 --loss absolute"
    result = json.loads(run(f"{command} --json")[1])
    assert result["sizes"] == [256, 1024]
    assert result["slope"] == pytest.approx([-0.5] * 3, abs=3 * max(result["slope_error"]))
    assert result["size_needed"] == sorted(result["size_needed"])
    code, out, _ = run("concentration --depth 1 --sizes 64,256 --trials 20 --algorithm amp")
    assert code == 0 and "empirical" in out and Path("concentration-2.png").is_file()


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("concentration --sizes 1k,2k", "--sizes"),
        ("concentration --sizes 512", "two different"),
        ("concentration --probability 95", "between 0 and 1"),
        ("concentration --within 0", "--within"),
        ("concentration vamp.safetensors --depth 3", "do not apply"),
        ("predict --depth 1 --target-db -90", "give only"),
        ("predict --density 1.5", "density"),
        ("predict detector.safetensors", "error-rate"),
        ("evaluate detector.safetensors", "error-rate"),
        ("evaluate vamp.safetensors --baseline omp", "fista"),
        ("evaluate vamp.safetensors --measurements y.npy", "needs --signals"),
    ],
)
def test_bad_options_end_with_one_message_and_no_file(run, command, reason):
    code, _, error = run(command)
    assert code == 1 and reason in error and not list(Path().glob("*.png"))
