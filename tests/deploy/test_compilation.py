import torch

from unrolled_vamp.deploy.compilation import BREAK_EVEN, compiled_if_repaid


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
