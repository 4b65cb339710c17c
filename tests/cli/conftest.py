import pytest

from unrolled_vamp.cli.app import main


@pytest.fixture
def command_line(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder, and gives its exit code, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(command):
        with pytest.raises(SystemExit) as stop:
            main(command.split())
        return stop.value.code, *capsys.readouterr()

    return run
