import pytest
import torch

import unrolled_vamp as uvamp
from tests.problems import SPARSE, draw

SHAPES = [(6, 10), (10, 6), (6, 6)]


def random(*shape, dtype=torch.float64, seed=0):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.filterwarnings("ignore:.*diverged")  # The problem is tiny.
def test_a_matrix_and_a_noise_variance_per_sample_equal_a_loop(shape, dtype):
    A, y = random(3, *shape, dtype=dtype) / 3, random(3, shape[0], dtype=dtype, seed=1)
    noise = torch.tensor([0.3, 0.01, 0.1], dtype=torch.float64)
    loop = [uvamp.VAMP(A[i], SPARSE, float(noise[i]), 3)(y[i]) for i in range(3)]
    torch.testing.assert_close(uvamp.VAMP(None, SPARSE, depth=3)(y, A, noise), torch.stack(loop))


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("tall", [False, True])
def test_derivatives_in_an_orthogonal_matrix_equal_finite_differences(is_complex, tall):
    A = uvamp.RowOrthogonal(3, 5, is_complex=is_complex).sample()
    A = (A.T if tall else A).contiguous().requires_grad_()
    y, net = (
        random(2, len(A), dtype=A.dtype),
        uvamp.VAMP(None, uvamp.BernoulliGaussian(0.4), 0.1, 2),
    )
    assert torch.autograd.gradcheck(lambda A: net(y, A), A, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda A: net(y, A), A, fast_mode=True)
    direction = random(*A.shape, dtype=A.dtype, seed=1)
    _, forward = torch.func.jvp(lambda A: net(y, A), (A.detach(),), (direction,))
    ahead, behind = (net(y, A.detach() + step * direction) for step in (1e-6, -1e-6))
    torch.testing.assert_close(forward, (ahead - behind) / 2e-6, atol=1e-6, rtol=0)


@pytest.mark.parametrize("shape", [(60, 100), (120, 100)])
def test_rank_deficient_matrices_without_noise(shape):
    A = random(shape[0], 50) @ random(50, shape[1], seed=1) / 50
    _, x, y = draw(A, noise_variance=0, prior=uvamp.BernoulliGaussian(0.08))
    estimate = uvamp.VAMP(None, SPARSE, 0.0, 25)(y.float(), A.float()[None])
    torch.testing.assert_close(estimate, x.float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_parameter_is_trained_cast_and_saved_with_its_network(dtype, tmp_path):
    A = torch.nn.Parameter(random(6, 10, dtype=dtype))
    net, y = uvamp.VAMP(A, SPARSE, 0.1, 2), random(6, dtype=dtype, seed=1)
    net(y).abs().sum().backward()
    torch.optim.SGD([p for p in net.parameters() if p.requires_grad], 0.1).step()
    assert not torch.equal(A, random(6, 10, dtype=dtype))
    uvamp.save(net, tmp_path / "net.safetensors")
    loaded = uvamp.load(tmp_path / "net.safetensors").double().to(torch.float32)
    torch.testing.assert_close(loaded(y), net(y))


def test_a_zero_matrix_in_a_batch_is_refused():
    with pytest.raises(uvamp.InputError, match="all zero"):
        uvamp.VAMP(None, SPARSE, 0.1)(
            torch.ones(2, 3), torch.stack([torch.eye(3), torch.zeros(3, 3)])
        )
