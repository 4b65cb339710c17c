import functools
import json

import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp
from tests.problems import perturb
from unrolled_vamp import PSK, QAM, Rayleigh, detect, error_rate, transmit
from unrolled_vamp.cli.app import main
from unrolled_vamp.core import chunks
from unrolled_vamp.tasks.wireless import detection
from unrolled_vamp.tasks.wireless.training import BitCrossEntropy, ChannelData
from unrolled_vamp.training import Stage, fit

QAM16 = QAM(16)


def problem(size, points=QAM16, snr_db=15, count=3):
    sent = transmit(Rayleigh(*size), points, snr_db, count, seed=0)
    return sent.H.cdouble(), sent.y.cdouble(), points, sent.noise_variance


@pytest.mark.parametrize(
    ("size", "points", "snr_db", "count", "gain"),
    [((64, 32), QAM16, 14, 512, 6), ((8, 8), QAM16, 22, 2048, 10), ((4, 4), QAM(4), 12, 4096, 4)],
)
def test_far_fewer_errors_than_lmmse(size, points, snr_db, count, gain):
    vamp, lmmse = (
        error_rate(
            Rayleigh(*size),
            points,
            snr_db,
            functools.partial(detect, method=method),
            errors=10**6,
            max_vectors=count,
        )
        for method in ("vamp", "lmmse")
    )
    assert vamp.errors > 40 and gain * vamp.symbol < lmmse.symbol
    assert 1 / 1.5 < vamp.bit / vamp.implied_bit < 1.5


@pytest.mark.parametrize(
    ("size", "points"),
    [((3, 5), QAM(4)), ((4, 6), QAM(4)), ((2, 3), QAM16), ((3, 4), PSK(8)), ((3, 12), PSK(2))],
)
def test_the_default_is_exact_where_that_is_as_cheap(size, points):
    sent = transmit(Rayleigh(*size), points, 30, 200, seed=0)
    default, exact, trained = (
        detect(sent.H, sent.y, points, sent.noise_variance, **way)
        for way in ({}, {"method": "exact"}, {"model": "mimo"})
    )
    assert torch.equal(default.llr, exact.llr)
    assert (default.bits != sent.bits).sum() < (trained.bits != sent.bits).sum()


@pytest.mark.parametrize(
    ("size", "points"), [((3, 7), QAM(4)), ((4, 4), QAM16), ((2, 1), QAM(4096)), ((8, 600), QAM16)]
)
def test_the_default_runs_the_layers_where_enumeration_costs_more(size, points):
    arguments = problem(size, points, count=1)
    assert torch.equal(detect(*arguments).llr, detect(*arguments, model="mimo").llr)


@pytest.mark.parametrize("method", detection.METHODS)
def test_empty_batches_pass_and_masked_entries_are_refused(method):
    H, y, points, _ = problem((6, 4), QAM(4))
    good = {"H": H, "y": y, "noise_variance": torch.ones(3), "prior_llr": torch.zeros(3, 4, 2)}
    run = functools.partial(detect, constellation=points, method=method)
    assert run(**{name: value[:0] for name, value in good.items()}).llr.shape == (0, 4, 2)
    for name, value in good.items():
        with pytest.raises(uvamp.InputError, match="masked"):
            run(**good | {name: np.ma.masked_array(value.numpy(), mask=True)})


def test_activation_checkpointing_keeps_less_and_gives_the_same_gradients():
    H, y, points, noise = problem((6, 4))
    net = perturb(uvamp.Detector(points, learn=True, hidden=4, readout_hidden=4))

    def run(recomputes):
        net.activation_checkpointing, kept = recomputes, []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            loss = net.llr(y, H.requires_grad_(), noise).sum()
        return len(kept), torch.autograd.grad(loss, [H, *net.parameters()], materialize_grads=True)

    (many, expected), (few, found) = run(False), run(True)
    assert few < many / 2
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("points", [QAM16, PSK(8), PSK(2)])
def test_state_evolution_predicts_a_large_system(points):
    channels, snr_db = Rayleigh(128, 64), {16: 11, 8: 8, 2: -1}[points.order]
    measured = error_rate(channels, points, snr_db, errors=600).symbol
    predicted = uvamp.predicted_error_rate(channels, points, snr_db, depth=6)
    assert measured == pytest.approx(predicted, rel=0.15)


@pytest.mark.parametrize("noise", [0.0, 1e-30])
@pytest.mark.parametrize("points", [PSK(2), QAM(4), QAM(256)])
@pytest.mark.parametrize("size", [(2, 2), (12, 8), (64, 32)])
def test_no_noise_in_single_precision(size, points, noise):
    sent = transmit(Rayleigh(*size), points, 200, 8, seed=0)
    for model in (None, "mimo"):
        result = detect(sent.H, sent.y, points, noise, model=model)
        assert result.llr.dtype == torch.float32 and result.llr.isfinite().all()
        assert torch.equal(result.bits, sent.bits)
    assert uvamp.VAMP(None, points)(sent.y, sent.H, noise).isfinite().all()


@pytest.mark.parametrize("noise", [0.0, 1e-3, 1e6])
@pytest.mark.parametrize("size", [(8, 8), (4, 12), (64, 32), (100, 100)])
def test_singular_channels_give_finite_llrs_and_silent_senders_zero(size, noise):
    H = Rayleigh(*size).batch(3, seed=0)
    H[0], H[1, :, 0], H[2] = 0, 0, H[2, :, :1].clone()
    y = (H @ QAM16.sample((3, size[1], 1), 0))[..., 0]
    llr = detect(H, y, QAM16, noise, depth=20).llr
    assert llr.isfinite().all()
    assert llr[0].abs().max() < 0.01 and llr[1, 0].abs().max() < 0.01


def test_batches_broadcast_in_chunks_as_in_a_loop(monkeypatch):
    H, y, _, _ = problem((6, 4), count=6)
    H, y, noise = H[:2, None], y.reshape(2, 3, 6), torch.linspace(0.1, 0.6, 6).reshape(2, 3)
    monkeypatch.setattr(chunks, "CPU_ENTRIES", 4 * 16)
    result = detect(H.numpy(), y.numpy(), QAM16, noise.numpy())
    for i, j in np.ndindex(2, 3):
        torch.testing.assert_close(
            result.llr[i, j], detect(H[i, 0], y[i, j], QAM16, noise[i, j]).llr
        )
    assert torch.equal(QAM16.modulate(result.bits), result.symbols.cfloat())
    assert detect(H[0, 0], y[:0], QAM16, 0.1).llr.shape == (0, 3, 4, 4)
    assert detect(H[:0, 0], y[0, :0], QAM(4), 0.1).llr.shape == (0, 4, 2)


def test_path_loss_changes_nothing():
    sent = transmit(Rayleigh(8, 6), QAM16, 12, 20, seed=0)
    near, far = (
        detect(g * sent.H, g * sent.y, QAM16, g**2 * sent.noise_variance).llr for g in (1, 2**-27)
    )
    torch.testing.assert_close(near, far, atol=1e-3, rtol=1e-3)


def test_real_channels_have_real_noise():
    result = detect([[2.0]], [[0.3], [-1.0]], PSK(2), 0.5, depth=3)
    np.testing.assert_allclose(result.llr.flatten(), [2 * 2 * 0.3 / 0.5, -2 * 2 / 0.5], rtol=1e-6)
    assert result.symbols.tolist() == [[1.0], [-1.0]]


def test_gradients_reach_the_channel():
    H, y, points, noise = problem((4, 3), QAM(4), snr_db=3, count=2)
    llr = lambda H: detect(H, y, points, noise, depth=3).llr  # noqa: E731
    assert torch.autograd.gradcheck(llr, H.requires_grad_(), fast_mode=True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"y": torch.ones(5, 8)}, "batch shape"),
        ({"y": torch.ones(8)}, "batch shape"),
        ({"y": torch.ones(3, 8, 1)}, "holds columns"),
        ({"y": torch.full((3, 8), torch.nan)}, "y holds nan"),
        ({"H": torch.full((3, 8, 6), torch.inf)}, "holds inf"),
        ({"noise_variance": -1}, "noise_variance"),
        ({"noise_variance": None}, "noise_variance"),
        ({"noise_variance": torch.ones(8)}, "one per signal"),
        ({"prior_llr": torch.zeros(3, 24)}, r"reshape\(3, 6, 4\)"),
        ({"prior_llr": torch.zeros(6, 4)}, "prior_llr has shape"),
        ({"prior_llr": torch.full((3, 6, 4), torch.nan)}, "prior_llr holds NaN"),
        ({"prior_llr": torch.zeros(3, 6, 4) + 1j}, "must be real"),
        ({"constellation": "16qam"}, "QAM"),
        ({"method": "zf"}, "choices"),
        ({"method": "exact"}, "limit"),
        ({"method": "lmmse", "depth": 3}, "belong"),
        ({"model": uvamp.VAMP(None, QAM16)}, "Detector"),
    ],
)
def test_bad_arguments(change, words):
    good = dict(zip(["H", "y", "constellation", "noise_variance"], problem((8, 6)), strict=True))
    with pytest.raises(uvamp.InputError, match=words):
        detect(**good | change)


def test_a_learned_detector_starts_classical_and_survives_saving(tmp_path):
    arguments = problem((8, 6), PSK(8), snr_db=5)
    net = uvamp.Detector(QAM16, learn=True, hidden=4, readout_hidden=4)
    classical = detect(*arguments, method="vamp").llr
    torch.testing.assert_close(detect(*arguments, model=net).llr, classical)
    uvamp.save(perturb(net), tmp_path / "net.safetensors")
    llr = detect(*arguments, model=tmp_path / "net.safetensors").llr
    assert torch.equal(llr, detect(*arguments, model=net).llr)
    assert not torch.allclose(llr, classical)
    assert net.constellation.order == 16 and all(p.requires_grad for p in net.parameters())


def test_training_lowers_the_cross_entropy():
    net = uvamp.Detector(QAM16, depth=4, learn=True, hidden=4, readout_hidden=4)
    size = {"receivers": 4, "senders": 4, "qam": [4, 16]}
    systems = [
        size | {"snr_db": (8, 12)},
        size | {"margin_db": (0, 3), "correlation": (0, 0.5), "spread_db": 6, "prior_share": 0.5},
    ]
    stage = Stage(steps=20, batch_size=1024, learning_rate=0.02, loss=BitCrossEntropy(caution=0.2))
    run = fit(net, ChannelData(systems=systems, validation_size=8000), [stage], progress=False)
    assert run.nmse_db[-1] < run.untrained_nmse_db[-1]


def test_a_system_needs_one_range_of_snr():
    with pytest.raises(uvamp.InputError, match="either snr_db or margin_db"):
        ChannelData(systems=[{"receivers": 4, "senders": 4}])


def test_the_default_keeps_its_gradients_after_inference_mode():
    detection._shipped.cache_clear()
    H, y, points, noise = problem((6, 4))
    with torch.inference_mode():
        expected = detect(H, y, points, noise, model="mimo").llr
        assert torch.equal(detect(H, y, points, noise).llr, expected)
    detect(H.cfloat().requires_grad_(), y.cfloat(), points, noise).llr.sum().backward()


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["error-rate", "--max-vectors", "50", *arguments])
    return stop.value.code, capsys.readouterr()


def test_the_command_plots_with_the_prediction_where_it_holds(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code, output = run(capsys, "--snr", "8:10:2", "--constellation", "16-QAM", "--json")
    result = json.loads(output.out)
    assert code == 0 and result["snr_db"] == [8, 10]
    assert result["vamp"][1]["symbol"] < result["lmmse"][1]["symbol"]
    assert result["vamp"][0]["symbol"] == pytest.approx(result["predicted"][0], rel=0.2)
    small = ["--receivers", "4", "--senders", "2", "--correlation", "0.5", "--snr", "60"]
    code, output = run(capsys, *small, "--exact", "--model", "mimo")
    assert code == 0 and "uncorrelated" in output.out and "none in 50" in output.out
    assert {path.name for path in tmp_path.iterdir()} == {"error-rate.png", "error-rate-2.png"}


@pytest.mark.parametrize("option", ["--snr=1:2:0", "--snr=0:1e9:1", "--constellation=ook"])
def test_the_command_names_a_bad_option(option, capsys):
    code, output = run(capsys, option)
    assert code == 1 and option.split("=")[0] in output.err
