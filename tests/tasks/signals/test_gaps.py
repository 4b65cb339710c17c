"""Learned mixtures on signals that each have gaps of their own."""

import pytest
import torch

import unrolled_vamp as uvamp
from unrolled_vamp.denoisers.vector_mixture import VectorMixture
from unrolled_vamp.tasks.signals import starts
from unrolled_vamp.tasks.signals.learned import LearnedPrior
from unrolled_vamp.tasks.signals.levels import levels_of


def problem(count, dtype, rows):
    torch.manual_seed(0)
    roots = torch.randn(count, 24, 24, dtype=dtype) * torch.logspace(0, -3, 24)
    means = torch.randn(count, 24, dtype=dtype) / 4
    mixture = VectorMixture.from_covariances(torch.ones(count), means, roots @ roots.mH)
    prior = LearnedPrior(mixture, levels=levels_of(mixture.sample(200, 0)))
    A = torch.randn(rows, 24, dtype=dtype) / 5 if rows else torch.eye(24, dtype=dtype)
    y = mixture.sample(7, 1).to(dtype) @ A.T + 0.03 * torch.randn(7, len(A), dtype=dtype)
    y[1] *= 1e3  # One signal is far beyond the examples.
    is_gap = torch.rand(y.shape) < 0.2
    is_gap[0] = False
    return prior, A, y.masked_fill(is_gap, torch.nan)


@pytest.mark.parametrize("noise", [None, 1e-3])
@pytest.mark.parametrize(
    ("count", "dtype", "rows"),
    [(1, torch.float32, None), (3, torch.float64, 20), (2, torch.complex128, 30)],
)
def test_a_batch_agrees_with_each_signal_under_its_own_rows(count, dtype, rows, noise, monkeypatch):
    monkeypatch.setattr(starts, "_CHUNK_ENTRIES", 2000)
    prior, A, y = problem(count, dtype, rows)
    net = uvamp.VAMP(A, prior, noise, self_tuning=noise is None)
    together = uvamp.assess(net, y)
    for index, own in enumerate(y):
        kept = ~own.isnan()
        alone = uvamp.assess(
            uvamp.VAMP(A[kept], prior, noise, self_tuning=noise is None), own[kept]
        )
        error = (together.estimate[index] - alone.estimate).abs().square().mean()
        if index == 1:  # Its gain is read from filled gaps, and so differs a little.
            assert error < alone.variance.mean()
            continue
        assert error < 1e-4 * alone.variance.mean()
        assert torch.allclose(together.variance[index], alone.variance, rtol=0.01)


def test_no_noise_and_a_singular_covariance_give_the_signal():
    torch.manual_seed(0)
    root = torch.randn(40, 5)
    prior = LearnedPrior(
        VectorMixture.from_covariances([1.0], torch.zeros(1, 40), (root @ root.T)[None])
    )
    x = torch.randn(2, 3, 5) @ root.T
    y = x.masked_fill(torch.rand(x.shape) < 0.3, torch.nan)
    for noise in (None, 0):
        result = uvamp.reconstruct(torch.eye(40), y, prior=prior, noise_variance=noise)
        assert torch.allclose(result.estimate, x, atol=1e-3) and result.variance.isfinite().all()
