import subprocess
import sys

import pytest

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
        ("predict --device abacus", "--device abacus"),
    ],
)
def test_a_mistake_gets_one_line_and_no_file(arguments, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="1"):
        main(arguments.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and not list(tmp_path.iterdir())
