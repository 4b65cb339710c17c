"""A forward function alone."""

import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp

X = torch.randn(2, 6, 8, generator=torch.Generator().manual_seed(0))


def fft(x):
    return torch.fft.fft2(x, norm="ortho")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_autograd_gives_the_adjoint_in_any_mode(mode):
    with mode():
        operator = uvamp.MatrixFree(lambda x: x.cumsum(-1), shape=(6, 8))
        back = operator.adjoint(X.clone())
    torch.testing.assert_close(back, X.flip(-1).cumsum(-1).flip(-1))
    assert not back.requires_grad


def test_the_adjoint_works_under_vmap():
    operator = uvamp.MatrixFree(lambda x: x.cumsum(-1), shape=(6, 8))
    torch.testing.assert_close(torch.vmap(operator.adjoint)(X), operator.adjoint(X))


def test_signals_are_complex_unless_the_function_or_dtype_says_otherwise():
    y = fft(X + 1j * X.flip(0))
    torch.testing.assert_close(uvamp.MatrixFree(fft, shape=(6, 8)).adjoint(y), X + 1j * X.flip(0))
    real = uvamp.MatrixFree(fft, shape=(6, 8), dtype=torch.float32)
    torch.testing.assert_close(real.adjoint(y), X)
    assert real.real_signals and uvamp.MatrixFree(torch.fft.rfft2, shape=(6, 8)).real_signals


def test_gradients_pass_through_the_adjoint_to_y_and_the_weights():
    layer, y = torch.nn.Linear(8, 8, bias=False), X[0].clone().requires_grad_()
    operator = uvamp.MatrixFree(layer, shape=8)
    assert [*operator.parameters()] == [layer.weight]
    for given, wanted in ((y, y), (X[0], layer.weight)):
        ours, theirs = (z.square().sum() for z in (operator.adjoint(given), given @ layer.weight))
        torch.testing.assert_close(*(torch.autograd.grad(z, wanted) for z in (ours, theirs)))


def test_outside_the_support_the_estimate_is_zero_and_a_hole_inside_is_filled():
    support, seen = torch.ones(16, 16, dtype=torch.bool), torch.ones(16, 16)
    support[:4], seen[9, 9] = False, 0
    operator = uvamp.MatrixFree(lambda x: seen * x, shape=(16, 16), support=support.numpy())
    estimate = uvamp.ImageNetwork(None, uvamp.WaveletShrinkage())(seen * support, operator)
    assert not estimate[:4].any() and estimate[9, 9] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("forward", "options", "message"),
    [
        (lambda x: x + 1, {"shape": 50}, "not linear"),
        (lambda x: x.clamp(-1, 1), {"shape": 50}, "not linear"),
        (torch.abs, {"shape": 50}, "not linear"),
        (lambda x: torch.from_numpy(np.cumsum(x.numpy(), 1)), {"shape": 50}, "pass its adjoint"),
        (lambda x: x.detach(), {"shape": 50}, "pass its adjoint"),
        (lambda x: x, {}, "needs the shape"),
        (lambda x: x, {"shape": 50, "support": torch.ones(5)}, "the shape of x"),
    ],
)
def test_what_has_no_adjoint_is_refused(forward, options, message):
    with pytest.raises(uvamp.InputError, match=message):
        uvamp.MatrixFree(forward, **options)
