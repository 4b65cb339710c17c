"""Training the picture network, which holds a stack of layers for each kind of operator."""

import functools

import pytest
import torch

import unrolled_vamp as uvamp
from unrolled_vamp.training import Batch, NetworkModule, Stage

OPERATORS = {
    "layers": lambda: uvamp.ScrambledDCT((32, 32), 0.5),
    "splitting_layers": lambda: uvamp.Mask(torch.eye(32) == 0),
}


def network():
    return uvamp.ImageNetwork(None, uvamp.WaveletShrinkage(), 1e-3, depth=3, learn=True)


def batch(stack):
    x, operator = torch.linspace(0, 1, 32) + 0.3 * torch.eye(32)[None], OPERATORS[stack]()
    return Batch(x, operator(x), operator)


def gradient(net, stack, **options):
    NetworkModule(net, **options).loss(batch(stack)).backward()
    return {name: p.grad for name, p in net.named_parameters() if p.grad is not None}


def test_a_greedy_stage_trains_one_layer_of_every_stack():
    net = network()
    groups = Stage(schedule="greedy", depth=2).parameter_groups(net)
    trained = {parameter for group in groups for parameter in group["params"]}
    second = [getattr(net, stack)[1] for stack in net.stacks]
    assert trained == {parameter for layer in second for parameter in layer.parameters()}
    assert trained < set(net.parameters())


@pytest.mark.parametrize("stack", OPERATORS)
def test_a_shallow_stage_runs_only_the_first_layers(stack):
    net, calls = network(), []
    for index, layer in enumerate(getattr(net, stack)):
        layer.register_forward_hook(lambda *_, index=index: calls.append(index))
    gradient(net, stack, stage=Stage(depth=2))
    assert calls == [0, 1]


@pytest.mark.parametrize("stack", OPERATORS)
def test_activation_checkpointing_gives_the_same_gradient(stack):
    net = network()
    net.activation_checkpointing = True
    expected = gradient(network(), stack)
    assert any(each.any() for each in expected.values())
    torch.testing.assert_close(gradient(net, stack), expected)


@pytest.mark.parametrize("stack", OPERATORS)
@pytest.mark.skipif(torch.__version__ < "2.13", reason="Nothing is compiled there.")
def test_the_stack_that_runs_is_the_compiled_one(stack, monkeypatch):
    calls = []

    def count(step, *arguments, **_):
        calls.append(step.__self__)
        return step(*arguments)

    monkeypatch.setattr(torch, "compile", lambda step, **_: functools.partial(count, step))
    net = network()
    torch.testing.assert_close(gradient(net, stack, compile=True), gradient(network(), stack))
    assert calls == list(getattr(net, stack))
