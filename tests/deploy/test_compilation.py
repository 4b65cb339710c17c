import functools
import types

import pytest
import torch

from unrolled_vamp.deploy.compilation import BREAK_EVEN, compiled_if_repaid

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="Nothing is compiled there.")


def step(x):
    return x.sin() + 1


def test_a_small_job_stays_eager():
    assert compiled_if_repaid(step, BREAK_EVEN / 2) is step


def test_a_large_job_still_runs_with_no_compiler(tmp_path, monkeypatch):
    from torch._inductor import config

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    fast, x = compiled_if_repaid(step, BREAK_EVEN), torch.arange(5.0)
    with config.patch({"cpp.cxx": (str(tmp_path / "absent"),)}):
        assert torch.equal(fast(x), step(x))
    assert fast.current is step


@pytest.mark.parametrize("name", ["TritonMissing", "GPUTooOldForTriton"])
def test_a_gpu_that_cannot_compile_runs_eagerly(name, monkeypatch):
    from torch._inductor import exc

    def backend(*_):
        gpu = [types.SimpleNamespace(name="old", major=6, minor=1)] * (name != "TritonMissing")
        raise getattr(exc, name)(*gpu, None)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    fast, x = compiled_if_repaid(step, BREAK_EVEN), torch.arange(5.0)
    assert torch.equal(fast(x), step(x)) and fast.current is step


def test_the_steps_own_error_is_raised_as_it_is_and_compiling_goes_on():
    fast = compiled_if_repaid(lambda a, b: a + b, BREAK_EVEN)
    with pytest.raises(RuntimeError, match=r"^The size of tensor a"):
        fast(torch.ones(2), torch.ones(3))
    assert fast.current is not fast.eager
