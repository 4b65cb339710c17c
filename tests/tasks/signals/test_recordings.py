"""Learning from a long recording, and filling the gaps of another."""

import json

import numpy as np
import pytest
import scipy.io.wavfile
import scipy.signal
import torch

import unrolled_vamp as uvamp
from unrolled_vamp.cli.app import main
from unrolled_vamp.io.arrays import read_array, read_described
from unrolled_vamp.tasks.signals.neural import NeuralDenoiser
from unrolled_vamp.tasks.signals.recordings import training_windows

WINDOW = 24


def recording(samples, seed):
    """A slow channel, and one that follows it two samples later around another level."""
    drive, own = np.random.default_rng(seed).normal(size=(2, samples + 2))
    first = scipy.signal.lfilter([1], [1, -1.6, 0.7], drive)
    return np.stack([first[2:], 10 - first[:-2] + 0.1 * own[2:]])


def with_gaps(x, share=0.3):
    return np.where(np.random.default_rng(0).random(x.shape) < share, np.nan, x)


@pytest.fixture(scope="module")
def prior():
    x = recording(1500, 0)
    x[1, 700:720] = np.nan
    return uvamp.learn_prior(recording=x, window=WINDOW, steps=1, progress=False)


def test_windows_hold_no_gap_and_their_reach_is_right():
    x = np.arange(300.0)
    x[100:110] = np.nan
    cut, reach = training_windows(np.stack([x, -x]), 20)
    assert cut.shape[1:] == (2, 20) and cut.isfinite().all()
    starts = cut[:, 0, 0]
    assert (starts[reach + 1 :] - starts[: -reach - 1]).min() >= 20


@pytest.mark.parametrize("samples", [1, 10, WINDOW, 25, 301])
def test_a_recording_of_any_length_comes_back_whole_with_its_measured_samples(prior, samples):
    x = recording(samples, 1)
    y = with_gaps(x)
    result = uvamp.reconstruct(None, y, prior=prior)
    assert result.estimate.shape == result.variance.shape == x.shape
    assert result.estimate.isfinite().all() and (result.variance >= 0).all()
    assert abs(result.estimate.numpy() - x)[~np.isnan(y)].max() < 0.1


@pytest.mark.parametrize("is_neural", [False, True])
def test_gaps_are_filled_without_seams_and_within_their_band(prior, is_neural):
    if is_neural:
        cnn = NeuralDenoiser(prior.model, shape=prior.shape).requires_grad_(False)
        prior = uvamp.LearnedPrior(cnn, prior.length, prior.levels, prior.shape, channels=True)
    x = recording(1200, 1)
    y, time = with_gaps(x), np.arange(1200)
    result, lost = uvamp.reconstruct(None, y, prior=prior), np.isnan(y)
    error = (result.estimate.numpy() - x) ** 2
    lines = [np.interp(time, time[~gap], row[~gap]) for row, gap in zip(x, lost, strict=True)]
    assert error[lost].mean() < 0.3 * ((lines - x) ** 2)[lost].mean()
    assert 0.9 < (error < 1.96**2 * result.variance.numpy())[lost].mean() < 0.99
    assert result.variance[~lost].max() < 0.01
    at_edges = np.isin(time % (WINDOW // 2), (0, WINDOW // 2 - 1))
    assert error[:, at_edges].mean() < 1.5 * error.mean()


def test_channels_in_other_units_give_the_same_result(prior, tmp_path):
    units, x = np.array([[1e3], [1e-2]]), recording(1500, 0)
    x[1, 700:720] = np.nan
    scaled = uvamp.learn_prior(recording=units * x, window=WINDOW, steps=1, progress=False)
    uvamp.save(scaled, tmp_path / "prior.safetensors")
    x = recording(600, 1)
    y, scaled = with_gaps(x), uvamp.load(tmp_path / "prior.safetensors")
    usual, other = (
        uvamp.reconstruct(None, u * y, prior=p) for u, p in [(1, prior), (units, scaled)]
    )
    errors = [
        np.square(r.estimate.numpy() / u - x).mean(1) for u, r in [(1, usual), (units, other)]
    ]
    np.testing.assert_allclose(*errors, rtol=0.1)
    np.testing.assert_allclose(
        other.variance.numpy().mean(1) / units[:, 0] ** 2, errors[1], rtol=0.5
    )
    # Under an operator, the prior works in the recording's own units.
    window, mask = (units * x)[:, :WINDOW], uvamp.Mask(~np.isnan(y[:, :WINDOW]))
    estimate = uvamp.VAMP(mask, scaled, 0.0)(mask(window)).numpy()
    assert (np.square((estimate - window) / units).mean(1) < 0.05 * x.var(1)).all()


def test_a_cnn_gives_each_channel_its_own_band(prior):
    gaussian, units = prior.model, torch.tensor([3.0, 0.4]).double()
    scales = units.repeat_interleave(WINDOW)
    covariance = scales.outer(scales) * gaussian.covariances_times(torch.eye(2 * WINDOW).double())
    scaled = uvamp.VectorMixture.from_covariances([1.0], scales * gaussian.means.value, covariance)
    cnn = uvamp.LearnedPrior(
        NeuralDenoiser(scaled, shape=prior.shape), 2 * WINDOW, None, prior.shape, True
    )
    x = units[:, None].numpy() * recording(900, 1)
    result = uvamp.reconstruct(None, y := with_gaps(x), prior=cnn)
    is_inside = np.square(result.estimate.numpy() - x) < 1.96**2 * result.variance.numpy()
    assert all(
        0.9 < row[lost].mean() < 0.995 for row, lost in zip(is_inside, np.isnan(y), strict=True)
    )


def test_spikes_are_set_aside(prior):
    x = recording(400, 1)
    y = x.copy()
    y[[0, 1, 0], [50, 171, 300]] += [60, -80, 50]
    result = uvamp.reconstruct(None, y, prior=prior)
    assert not result.weights[[0, 1, 0], [50, 171, 300]].any() and 3 <= result.set_aside < 12
    assert abs(result.estimate.numpy() - x).max() < 3
    assert uvamp.reconstruct(None, x, prior=prior).set_aside == 0


def test_noise_is_found_and_removed(prior):
    x = recording(600, 1)
    result = uvamp.reconstruct(None, x + np.random.default_rng(0).normal(size=x.shape), prior=prior)
    assert 0.6 < float(result.noise_variance) < 1.4
    assert ((result.estimate.numpy() - x) ** 2).mean() < 0.35


def test_a_gap_longer_than_a_window_gets_the_priors_mean_and_variance(prior):
    y = recording(300, 1)
    y[:, 100:200] = np.nan
    result = uvamp.reconstruct(None, y, prior=prior)
    assert result.estimate[:, 150].tolist() == pytest.approx([0, 10], abs=1.5)
    assert result.variance[:, 150].tolist() == pytest.approx(recording(9999, 2).var(1), rel=0.4)


def test_independent_samples_are_denoised_and_their_gaps_stay_unknown():
    model = uvamp.BernoulliGaussian(0.1)
    x = model.sample(300, generator=0)
    y = x + 0.05 * torch.randn(300, generator=torch.manual_seed(0))
    y[100:110] = torch.nan
    result = uvamp.reconstruct(None, y, prior=uvamp.LearnedPrior(model, 32), noise_variance=0.05**2)
    assert (result.estimate - x)[~y.isnan()].square().mean() < 0.5 * 0.05**2
    torch.testing.assert_close(result.variance[100:110], torch.full((10,), 0.1))


@pytest.mark.parametrize(
    ("y", "words"),
    [
        (np.ones((50, 2)), "time along the last axis"),
        (np.full((2, 50), np.nan), "Every sample"),
        (np.full((2, 50), np.inf), "finite"),
    ],
)
def test_mistakes_are_named(prior, y, words):
    with pytest.raises(uvamp.InputError, match=words):
        uvamp.reconstruct(None, y, prior=prior)


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("a,b\n,\n1.5,\n,2.5\n3.5,NA\n,\n", ["--", "x-", "-x", "x-", "--"]),
        ("date,a,b\n2020-01-01,,\n2020-01-02,1.5,2.5\n2020-01-03,,\n", ["--", "xx", "--"]),
        ("date,a,b\n2020-01-01,NA,\n" + "2020-01-02,1.5,2.5\n" * 30, ["--"] + ["xx"] * 30),
        ("a;b;\n1,5;2,5;\n;2,5;\n1,5;;\n", ["xx", "-x", "x-"]),
        (",a,b\n0,1.5,2.5\n1,,\n2,1.5,\n", ["xx", "--", "x-"]),
        ('a\n1.5\n\n""\nnan\n2.5\n', ["x", "-", "-", "-", "x"]),
        ("a,b,c\n1.5,2.5,3.5\n" + "1.5,,\n" * 30, ["xxx"] + ["x--"] * 30),
        ("a,b,c\n1.5,2.5,3.5\n" + ",,1.5\n" * 30, ["xxx"] + ["--x"] * 30),
    ],
)
def test_empty_cells_are_gaps_and_no_row_is_lost(tmp_path, text, rows):
    (tmp_path / "y.csv").write_text(text)
    table, _ = read_described(tmp_path / "y.csv", gaps=True)
    assert ["".join("-" if gap else "x" for gap in row) for row in np.isnan(table)] == rows


@pytest.mark.parametrize(
    ("dtype", "zero", "half"), [("u1", 128, 192), ("i2", 0, 2**14), ("f4", 0, 0.5)]
)
def test_sound_has_a_full_scale_of_one(tmp_path, dtype, zero, half):
    scipy.io.wavfile.write(tmp_path / "a.wav", 8000, np.array([[zero, half]] * 3, dtype))
    assert read_array(tmp_path / "a.wav").tolist() == [[0, 0.5]] * 3


def test_one_command_trains_on_sound_and_one_fills_a_table(tmp_path, monkeypatch, capsys):
    def run(words, code="0"):
        with pytest.raises(SystemExit, match=code):
            main(words.split())
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    x, unseen = recording(1000, 0).T / 50, recording(200, 1).T / 50
    scipy.io.wavfile.write("x.wav", 360, (2**15 * x).astype(np.int16))
    np.savetxt("x.csv", x, delimiter=",")
    for name in ("x.wav", "x.csv"):
        assert "--window" in run(f"train --signals {name} --out refused", "[12]").err
    run("train --signals x.wav --window 12 --steps 1 --out prior")
    cells = np.where(np.isnan(with_gaps(unseen)), "", unseen.astype(str))
    np.savetxt("gappy.csv", cells, "%s", ",", header="first,second", comments="")
    words = "reconstruct gappy.csv --model prior --out filled.csv --error-map variance.csv --json"
    assert json.loads(run(words).out)["filled"] == (cells == "").sum()
    error = (read_array("filled.csv") - unseen) ** 2
    assert error.mean() < 0.01 * unseen.var(0).mean()
    assert 0.5 < error.mean() / read_array("variance.csv").mean() < 2
    run("reconstruct x.wav --model prior --out clean.wav")
    rate, clean = scipy.io.wavfile.read("clean.wav")
    assert rate == 360 and torch.allclose(torch.tensor(clean).double(), torch.tensor(x), atol=1e-3)
