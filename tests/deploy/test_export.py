import subprocess
import sys

import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp
from tests.problems import NOISE, SPARSE, draw, error_db, perturb
from unrolled_vamp.cli.app import main

A, _, Y = draw(uvamp.IIDGaussian(30, 60), 7)
RUN_ALONE = """
import sys
sys.modules["unrolled_vamp"] = None
import numpy, onnxruntime, torch
y = numpy.load("y.npy")
program, runtime = torch.export.load("net.pt2").module(), onnxruntime.InferenceSession("net.onnx")
numpy.savez("out.npz", *(x for batch in (y, y[:1]) for x in
    (program(torch.from_numpy(batch)).numpy(), runtime.run(None, {"y": batch})[0])))
"""


def test_both_formats_run_without_the_package_at_any_batch_size(tmp_path):
    net = perturb(uvamp.VAMP(A, SPARSE, NOISE, depth=2, learn=True))
    uvamp.save(net, tmp_path / "model.safetensors")
    for name in ("net.pt2", "net.onnx"):
        with pytest.raises(SystemExit, match="0"):
            main(["export", str(tmp_path), "--out", str(tmp_path / name)])
    np.save(tmp_path / "y.npy", Y.float())
    subprocess.run([sys.executable, "-c", RUN_ALONE], cwd=tmp_path, check=True)
    outputs = np.load(tmp_path / "out.npz")
    assert [len(x) for x in outputs.values()] == [7, 7, 1, 1]
    for x in outputs.values():
        assert error_db(torch.from_numpy(x), net(Y)[: len(x)]).max() < -60


def test_complex_goes_to_pt2_but_not_to_onnx(tmp_path):
    net = uvamp.AMP(None, SPARSE, depth=1)
    uvamp.export(net, tmp_path / "net.pt2", 1j * A)
    y = Y.to(torch.complex64)
    torch.testing.assert_close(torch.export.load(tmp_path / "net.pt2").module()(y), net(y, 1j * A))
    with pytest.raises(uvamp.InputError, match=r"no complex numbers.*PlainMatrix"):
        uvamp.export(net, tmp_path / "net.onnx", 1j * A)


class Branching(torch.nn.Module):
    def forward(self, r):
        return r / 2 if r.max() > 1 else r / 3


def test_the_part_at_fault_is_named_and_no_file_is_left(tmp_path):
    with pytest.raises(uvamp.InputError, match=r"cannot express the denoiser \(Branching\)"):
        uvamp.export(uvamp.VAMP(A, Branching(), NOISE, depth=1), tmp_path / "net.pt2")
    assert not list(tmp_path.iterdir())
