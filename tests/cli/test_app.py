import io
import subprocess
import sys

import numpy as np
import pytest
import torch

from unrolled_vamp.cli.app import app, main

PROBE = """
import sys
import unrolled_vamp as uvamp
from unrolled_vamp.cli.app import main
try:
    main(["--help"])
except SystemExit:
    assert "torch" not in sys.modules
uvamp.load("lvamp")
assert not {"lightning", "matplotlib", "sklearn"} & sys.modules.keys()
"""


def test_help_needs_no_torch_and_inference_no_lightning():
    subprocess.run([sys.executable, "-c", PROBE], check=True, capture_output=True)


@pytest.mark.parametrize("command", [c.callback.__name__ for c in app.registered_commands])
def test_every_command_takes_a_device(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command.replace("_", "-"), "--help"])
    assert "--device" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("evaluate [missing].safetensors", "[missing].safetensors"),
        ("export lvamp --out model.zip", ".pt2 or .onnx"),
        ("predict --plot " + "a" * 300 + ".png", "Cannot write"),
        ("predict --device abacus", "--device abacus"),
    ],
)
def test_a_mistake_gets_one_line_and_no_file(arguments, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="1"):
        main(arguments.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and not list(tmp_path.iterdir())


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_any_stream_takes_the_help_and_the_results(encoding, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding, write_through=True))
    np.save("A.npy", np.eye(4))
    np.save("y.npy", np.ones((2, 4)))
    lines = [f"{c.callback.__name__.replace('_', '-')} --help" for c in app.registered_commands]
    lines += ["reconstruct y.npy --matrix A.npy --out 信号.npy", "predict --depth 2 --plot φ.png"]
    for line in lines:
        with pytest.raises(SystemExit, match="0"):
            main(line.split())
    assert b"Wrote \\u03c6.png" in sys.stdout.buffer.getvalue()


def test_a_device_without_float64_is_refused_in_one_line(command_line, monkeypatch):
    def zeros(*size, dtype=None, device=None):
        if dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        return torch.ones(*size)

    monkeypatch.setattr(torch, "zeros", zeros)
    status, _, error = command_line("error-rate --device mps")
    assert status == 1 and error.count("\n") == 1 and "mps" in error and "float64" in error
