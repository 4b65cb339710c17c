import json

import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp
from unrolled_vamp.cli.app import main
from unrolled_vamp.cli.commands import picture
from unrolled_vamp.tasks.imaging.scans import pieces
from unrolled_vamp.tasks.imaging.training.losses import PictureDenoising
from unrolled_vamp.tasks.imaging.training.pictures import PictureData
from unrolled_vamp.training import Stage, fit

ROWS, COLUMNS = np.mgrid[:32, :32]
DISC = 0.2 + 0.6 * (np.hypot(ROWS - 15, COLUMNS - 13) < 9)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "album").mkdir()
    uvamp.write_picture("album/grey.png", DISC)
    uvamp.write_picture("album/colour.png", np.stack([DISC, DISC**2, DISC / 2])[:, :31, :27])
    uvamp.write_picture("mask.png", (ROWS + COLUMNS) % 3 > 0)


def run(line, status=0):
    with pytest.raises(SystemExit) as stop:
        main(line.split())
    assert stop.value.code == status


@pytest.mark.parametrize(
    "arguments",
    [
        "album/colour.png",
        "album/grey.png --operator hadamard",
        "album/grey.png --operator blocks --ratio 0.2",
        "album/grey.png --operator Fourier",
        "album/grey.png --operator motion --width 7",
        "album/grey.png --operator pixels --pattern mask.png",
    ],
)
def test_the_reported_psnr_is_that_of_the_written_picture(arguments, capsys, tmp_path):
    run(f"picture {arguments} --out x.png --json")
    report = json.loads(capsys.readouterr().out)
    error = uvamp.read_picture("x.png") - uvamp.read_picture(arguments.split()[0])
    assert report["psnr_db"] == pytest.approx(-10 * np.log10(np.mean(error**2)), abs=0.3)
    assert report["psnr_db"] > report["adjoint_psnr_db"] + 3
    assert (tmp_path / report["plot"]).is_file()


def test_a_large_picture_is_measured_in_tiles_with_progress(capsys, monkeypatch):
    monkeypatch.setattr(picture, "_MOST_PIXELS", 0)
    monkeypatch.setattr(pieces, "TILE", 20)
    run("picture album/grey.png --operator pixels --pattern mask.png --out x.png")
    assert "Reconstructing: 100%" in capsys.readouterr().err
    assert np.mean((uvamp.read_picture("x.png") - DISC) ** 2) < 3e-3


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (
            "picture album/colour.png --operator pixels --pattern mask.png",
            "but the picture (31, 27)",
        ),
        ("picture album/grey.png --operator blur --ratio 0.5", "--ratio does not apply"),
        ("picture album/grey.png --pattern mask.png", "--pattern does not go with"),
        ("picture album/grey.png --out mask.png", "mask.png"),
        ("picture album/grey.png --out x.txt", "does not name a picture"),
        ("picture album/grey.png --model lvamp", "not a network for pictures"),
        ("train-pictures mask.png", "not a folder"),
    ],
)
def test_mistakes_are_named_and_leave_nothing(line, cause, capsys, tmp_path):
    run(line, status=1)
    assert cause in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["album", "mask.png"]


def test_training_on_a_folder_writes_a_model_for_pictures():
    run("train-pictures album --operator blur --steps 2 --size 16 --batch-size 1 --out run")
    net = uvamp.load("run")
    assert isinstance(net, uvamp.ImageNetwork)
    assert net.recipe["data"]["operators"] == {"blur": 1}


def test_every_family_is_drawn_and_collages_stay_in_range():
    data = PictureData(folder="album", size=24, collaged=1, validation_size=1)
    net = uvamp.ImageNetwork(None, uvamp.WaveletShrinkage())
    batches = data.validation(net, torch.Generator().manual_seed(0))
    kinds = {type(batch.operator).__name__ for batch in batches}
    assert kinds >= {"ScrambledDCT", "Blockwise", "MaskedFourier", "Mask", "MultiCoil", "Radon"}
    assert kinds & {"Blur", "Convolution"}
    first, second = (data.draw(net, 8, torch.Generator().manual_seed(1)) for _ in range(2))
    assert torch.equal(first.y, second.y)
    assert 0 <= first.x.min() < first.x.max() <= 1


def test_a_small_unet_learns_to_denoise():
    torch.manual_seed(0)
    net = uvamp.ImageNetwork(None, uvamp.UNetDenoiser([8], [1]), depth=1, learn=True)
    data = PictureData(folder="album", size=16, operators={})
    stage = Stage(
        steps=50, batch_size=4, learning_rate=0.02, loss=PictureDenoising(deviations=(0.3, 0.3))
    )
    result = fit(net, data, stage, progress=False)
    assert result.nmse_db[-1] < result.untrained_nmse_db[-1] - 3
