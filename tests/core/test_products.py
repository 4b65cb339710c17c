import pytest
import torch

from unrolled_vamp.core import tensors


@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_through_onednn_is_the_product(transposed, monkeypatch):
    monkeypatch.setattr(tensors, "_PREFERS_ONEDNN", True)
    generator = torch.Generator().manual_seed(0)
    rows, matrix = (torch.randn(n, 200, generator=generator, requires_grad=True) for n in (97, 200))
    factor = matrix.T if transposed else matrix
    assert tensors._suits_onednn(rows, factor)
    ours, exact = tensors.matmul(rows, factor), rows.double() @ factor.double()
    torch.testing.assert_close(ours, exact.float(), atol=1e-4, rtol=0)
    gradients = (torch.autograd.grad(z.square().mean(), (rows, matrix)) for z in (ours, exact))
    torch.testing.assert_close(*gradients)
    mapped = torch.vmap(tensors.matmul, (0, None))(torch.stack([rows, 2 * rows]), factor)
    torch.testing.assert_close(mapped[1], 2 * ours, atol=1e-3, rtol=0)


def test_onednn_is_not_used_where_it_would_round():
    convolutions = torch.backends.mkldnn.conv
    before, convolutions.fp32_precision = convolutions.fp32_precision, "bf16"
    try:
        assert not tensors._suits_onednn(torch.ones(100, 200), torch.ones(200, 200))
    finally:
        convolutions.fp32_precision = before


def test_the_choice_of_onednn_does_not_restrict_a_dynamic_batch(monkeypatch):
    monkeypatch.setattr(tensors, "_PREFERS_ONEDNN", True)
    generator = torch.Generator().manual_seed(0)
    rows, matrix = (torch.randn(n, 200, generator=generator) for n in (8, 200))
    torch._dynamo.mark_dynamic(rows, 0, min=2, max=1024)
    product = torch.compile(tensors.matmul, backend="eager", fullgraph=True)
    torch.testing.assert_close(product(rows, matrix), rows @ matrix)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(product(matrix.clone(), matrix), matrix @ matrix)
