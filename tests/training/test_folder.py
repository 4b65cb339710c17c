"""Two runs never share a folder."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.training.small import DATA, network
from unrolled_vamp import InputError
from unrolled_vamp.training import Stage, fit
from unrolled_vamp.training.fitting import preparing


@pytest.mark.parametrize("resume", [False, True])
def test_a_second_run_is_refused_while_the_first_prepares(tmp_path, resume):
    options = {"folder": tmp_path / "run", "progress": False}
    with preparing(options), ThreadPoolExecutor(1) as other:
        second = other.submit(fit, network(), DATA, Stage(steps=1), resume=resume, **options)
        with pytest.raises(InputError, match="Another run is training"):
            second.result()
        fit(network(), DATA, Stage(steps=1), **options)
    held = sorted(path.name for path in options["folder"].iterdir())
    assert held == ["logs", "model.safetensors", "training-state.pt"]
