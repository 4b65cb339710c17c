"""Torch's transforms on one network of each kind."""

import copy
import pickle

import pytest
import torch

import unrolled_vamp as uvamp
from tests.problems import NOISE, SPARSE, error_db

A = uvamp.IIDGaussian(30, 60).sample()
CHANNEL = uvamp.Rayleigh(8, 4).sample()
NETWORKS = {
    "lvamp": lambda: uvamp.load("lvamp"),
    "lamp": lambda: uvamp.load("lamp"),
    "ecg": lambda: uvamp.load("ecg"),
    "image": lambda: uvamp.load("image").for_operator(uvamp.ScrambledDCT((16, 16), 0.5)),
    "mimo": lambda: uvamp.load("mimo").for_operator(CHANNEL, 0.05),
    "self-tuning": lambda: uvamp.VAMP(A, SPARSE, depth=3, self_tuning=True),
    "probed": lambda: uvamp.VAMP(A, torch.nn.Softshrink(0.1), NOISE, depth=2),
    "generalized": lambda: uvamp.GeneralizedVAMP(A, SPARSE, uvamp.Clipping(100.0, None, NOISE), 3),
    "fista": lambda: uvamp.FISTA(A, 0.1, depth=3),
    "lasso": lambda: uvamp.LassoVAMP(A, 0.1, depth=3),
}


@pytest.mark.filterwarnings("ignore:.*LASSO")
@pytest.mark.parametrize("name", NETWORKS)
def test_transforms_and_copies(name):
    net = NETWORKS[name]()
    shape = (3, *net.operator.input_shape)
    y = net.operator(SPARSE.sample(shape, 0) + 0.01 * uvamp.Gaussian().sample(shape, 1))
    expected = net(y).detach()

    def gap_db(actual, wanted=expected):
        return error_db(actual.flatten(1), wanted.flatten(1)).median()

    def loss(y):
        return net(y).abs().square().sum()

    assert gap_db(torch.vmap(net)(y)) < -60
    leaf = y.clone().requires_grad_()
    assert gap_db(torch.func.grad(loss)(y), torch.autograd.grad(loss(leaf), leaf)[0]) < -60
    with torch.autocast("cpu"):
        trace = net.trace(y)
    assert trace.variances.dtype == torch.float32 and gap_db(trace.estimates[-1]) < -60
    for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert torch.equal(twin(y), expected)
