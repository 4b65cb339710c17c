"""What must hold on a CUDA device. Without one, a device that holds no values stands in."""

import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp
from tests.problems import NOISE, SPARSE, draw, error_db
from unrolled_vamp.cli.app import main

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

A = uvamp.IIDGaussian(100, 200).sample()
NETWORKS = {
    "lvamp": lambda: uvamp.load("lvamp"),
    "lamp": lambda: uvamp.load("lamp"),
    "ecg": lambda: uvamp.load("ecg"),
    "image": lambda: uvamp.load("image").for_operator(uvamp.ScrambledDCT((32, 32), 0.5)),
    "complex": lambda: uvamp.VAMP(1j * A, uvamp.PiecewiseLinear(), NOISE, damping=0.9),
    "mixture": lambda: uvamp.AMP(A, uvamp.GaussianMixture([9, 1], [0, 0], [0, 1]), depth=8),
    "self-tuning": lambda: uvamp.VAMP(A, SPARSE, self_tuning=True),
    "generalized": lambda: uvamp.GeneralizedVAMP(A, SPARSE, uvamp.GaussianNoise(NOISE), depth=5),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_forward_pass_reads_no_value_and_stays_on_its_device(name):
    net = NETWORKS[name]().to("meta")
    estimate = net(torch.empty(3, *net.operator.output_shape, device="meta"))
    assert estimate.is_meta and estimate.shape == (3, *net.operator.input_shape)


@pytest.mark.parametrize("name", ["lvamp", "complex", "mixture", "self-tuning", "generalized"])
def test_a_forward_pass_with_weights_reads_no_value(name):
    net = NETWORKS[name]().to("meta")
    y = torch.empty(3, *net.operator.output_shape, device="meta")
    for weights in (torch.empty_like(y), torch.empty_like(y[0])):
        assert net(y, weights=weights).shape == (3, *net.operator.input_shape)


@needs_cuda
@pytest.mark.parametrize("name", NETWORKS)
@torch.no_grad()
def test_a_cuda_graph_replays_what_the_cpu_computes(name):
    net = NETWORKS[name]()
    x = SPARSE.sample((2, 8, *net.operator.input_shape), generator=0)
    first, second = net.operator(x)
    expected = net(second)
    net, y = net.cuda(), first.cuda()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        net(y)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):  # Capture fails if anything waits on the host.
            estimate = net(y)
    y.copy_(second)
    graph.replay()
    assert error_db(estimate.cpu().flatten(1), expected.flatten(1)).median() < -60


@needs_cuda
@pytest.mark.parametrize(
    "command",
    [
        "train --steps 5 --depth 2 --no-progress",
        "train --matrix A.npy --signals x.npy --noise-variance 2e-5 --steps 2 --no-progress",
        "evaluate lvamp --count 50",
        "predict lvamp",
        "reconstruct y.npy --matrix A.npy --out estimates.npy",
        "reconstruct y250.npy --model lvamp --out estimates.npy",
        "export lvamp --out lvamp.pt2",
    ],
)
def test_commands_take_the_device(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, x, y = draw(A, 300)
    for name, array in {"A": A, "x": x, "y": y, "y250": torch.ones(3, 250)}.items():
        np.save(f"{name}.npy", array)
    torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.max_memory_allocated()
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--device", "cuda"])
    assert torch.cuda.max_memory_allocated() > resting + 10_000


@needs_cuda
def test_a_scanner_follows_the_device_of_its_data():
    assert uvamp.Radon((8, 8), torch.arange(0, 180, 20).cuda())(torch.ones(8, 8).cuda()).is_cuda
    kspace = torch.randn(2, 32, 32, generator=torch.Generator().manual_seed(0)).cuda()
    assert all(field.is_cuda for field in uvamp.whiten_coils(kspace, np.ones((2, 32, 32))))
