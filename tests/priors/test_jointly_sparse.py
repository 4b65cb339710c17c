import pytest
import torch

import unrolled_vamp as uvamp
from tests.problems import SPARSE

JOINT = uvamp.JointlySparse(0.1)


def test_one_vector_is_bernoulli_gaussian():
    A = uvamp.IIDGaussian(40, 80).sample()
    y = SPARSE.sample((3, 80), 0, torch.float64) @ A.T
    joint = uvamp.VAMP(uvamp.MultipleVectors(A, 1), JOINT, 1e-3, 4)(y[:, None])
    torch.testing.assert_close(joint[:, 0], uvamp.VAMP(A, SPARSE, 1e-3, 4)(y))


def test_the_divergence_is_the_jacobians_trace():
    r = JOINT.sample((3, 20), 0, torch.float64) + 0.3 * uvamp.Gaussian().sample((3, 20), 1)

    def denoise(r):
        return JOINT(uvamp.Message(r, torch.full((1, 1), 0.09), uvamp.Groups(2)))

    jacobian = torch.func.jacrev(lambda r: denoise(r).value)(r).reshape(60, 60)
    torch.testing.assert_close(denoise(r).divergence.squeeze(), jacobian.trace() / 60)


@pytest.mark.filterwarnings("ignore:.*diverged")  # Single vectors must fail.
def test_a_shared_support_is_recovered_where_single_vectors_are_not(tmp_path):
    A = uvamp.IIDGaussian(60, 300, is_complex=True).sample()
    net = uvamp.VAMP(uvamp.MultipleVectors(A, 8), JOINT, 1e-4, 20)
    x = JOINT.sample((4, 8, 300), 0, torch.complex64)
    y = net.operator(x)
    assert (net(y) - x).norm() < 0.01 * x.norm()
    assert (uvamp.VAMP(A, SPARSE, 1e-4, 20)(y) - x).norm() > 0.1 * x.norm()
    uvamp.save(net, tmp_path / "net.safetensors")
    assert torch.equal(uvamp.load(tmp_path / "net.safetensors")(y), net(y))


@pytest.mark.filterwarnings("ignore:.*diverged")  # The problem is tiny.
def test_pilots_and_noise_per_sample_equal_a_loop():
    A = uvamp.Rayleigh(10, 20).batch(3, 0, torch.complex128)
    operator, noise = uvamp.MultipleVectors(A, 3), torch.tensor([0.1, 0.01, 0.001])
    y, net = operator(JOINT.sample((3, 3, 20), 0, A.dtype)), uvamp.VAMP(None, JOINT, depth=3)
    loop = [net(y[i], uvamp.MultipleVectors(A[i], 3), noise[i]) for i in range(3)]
    torch.testing.assert_close(net(y, operator, noise), torch.stack(loop))


def test_a_batch_is_never_taken_for_the_vectors():
    with pytest.raises(uvamp.InputError, match="MultipleVectors"):
        uvamp.VAMP(torch.eye(4), JOINT, 0.1)(torch.ones(3, 4))
