import shutil

import pytest
import torch

import unrolled_vamp as uvamp
from tests.problems import NOISE, SPARSE, draw


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.parametrize(
    ("count", "dtype", "other_dtype"),
    [(2, torch.float64, torch.float32), (32, torch.float32, torch.float64)],
    ids=["plain weights", "packed weights"],
)
def test_frozen_equals_eager_and_refuses_other_inputs(count, dtype, other_dtype):
    A, _, y = draw(uvamp.IIDGaussian(20, 40), count)
    y = y.to(dtype)
    net = uvamp.VAMP(A, SPARSE, NOISE, depth=2)
    frozen = uvamp.freeze(net, y)
    torch.testing.assert_close(frozen(y.T.contiguous().T), net(y))
    for other in (y[:1], y.to(other_dtype)):
        with pytest.raises(uvamp.InputError, match="frozen for"):
            frozen(other)


def test_a_missing_triton_is_named(monkeypatch):
    from torch._inductor import exc

    def fail(*_, **__):
        raise exc.TritonMissing(None)

    monkeypatch.setattr(torch._inductor, "aoti_compile_and_package", fail)
    with pytest.raises(uvamp.InputError, match=r"Compiling failed: .*triton"):
        uvamp.freeze(uvamp.VAMP(torch.eye(4), SPARSE, NOISE, depth=1), torch.ones(4))


def test_a_complex_network_is_refused_at_once():
    net = uvamp.VAMP(1j * torch.eye(4), SPARSE, NOISE, depth=2)
    with pytest.raises(uvamp.InputError, match="real networks only"):
        uvamp.freeze(net, torch.ones(4))
