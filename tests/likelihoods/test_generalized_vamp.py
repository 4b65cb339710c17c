import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp
from tests.problems import NOISE, SPARSE, draw, error_db, perturb
from tests.reference.wireless import generalized_vamp
from unrolled_vamp import GaussianNoise, GeneralizedVAMP, IIDGaussian, Sign
from unrolled_vamp.training import LikelihoodData, Stage, fit

THREE_BITS = uvamp.Quantizer.for_variance(3, 0.2)
OUTLIERS = uvamp.Outliers(2e-4, 0.05, 2.0)
LIKELIHOODS = [GaussianNoise(0), Sign(), THREE_BITS, uvamp.Clipping(0.5), OUTLIERS]


@pytest.mark.parametrize("noise", [NOISE, 0.0])
@pytest.mark.parametrize("ensemble", [IIDGaussian(50, 100), IIDGaussian(80, 60, is_complex=True)])
def test_gaussian_noise_gives_vamp(ensemble, noise):
    A, _, y = draw(ensemble, noise_variance=noise)
    general = GeneralizedVAMP(A, SPARSE, GaussianNoise(noise), 30).trace(y).estimates
    plain = uvamp.VAMP(A, SPARSE, noise, 30).trace(y).estimates
    torch.testing.assert_close(general, plain, atol=1e-8, rtol=0)


@pytest.mark.parametrize(("rows", "likelihood"), [(120, Sign()), (40, THREE_BITS)])
def test_layers_equal_numpy(rows, likelihood):
    A, _, z = draw(IIDGaussian(rows, 60), count=1, noise_variance=0)
    y = likelihood.sample(z[0])
    edges = (edge.numpy() for edge in likelihood.interval(y))
    expected = list(generalized_vamp(A.numpy(), *edges, 0.1, 5))
    found = GeneralizedVAMP(A, SPARSE, likelihood, 5).trace(y).estimates
    np.testing.assert_allclose(found, expected, atol=1e-8)


def test_bits_as_booleans_or_zeros_and_ones():
    A, _, z = draw(IIDGaussian(60, 30))
    net = GeneralizedVAMP(A, SPARSE, Sign(), 3)
    for y in (z > 0, (z > 0).float(), (z > 0).numpy(), (z > 0).numpy().astype(np.uint8)):
        assert torch.equal(net(y), net(z.sign().float()))
    with pytest.raises(uvamp.InputError, match="y is real"):
        net(z > 0, 1j * A)


def test_signs_of_a_tiny_signal():
    A, _, z = draw(IIDGaussian(60, 30))
    usual, tiny = (
        GeneralizedVAMP(A, uvamp.BernoulliGaussian(0.1, scale**2), Sign(), 5)(z > 0) / scale
        for scale in (1, 1e-8)
    )
    torch.testing.assert_close(tiny, usual, atol=1e-3, rtol=0)


def test_a_matrix_and_a_noise_variance_per_sample_equal_a_loop():
    A = uvamp.Rayleigh(24, 6).batch(2, 0, torch.complex128)
    y = Sign().sample((A @ uvamp.QAM(4).sample((2, 6, 1), 0, A.dtype))[..., 0])
    loop = [GeneralizedVAMP(A[i], uvamp.QAM(4), Sign(v), 3)(y[i]) for i, v in enumerate((0.25, 1))]
    batched = GeneralizedVAMP(None, uvamp.QAM(4), Sign(), 3)(y, A, torch.tensor([0.25, 1]))
    torch.testing.assert_close(batched, torch.stack(loop))


@pytest.mark.parametrize("likelihood", [*LIKELIHOODS, uvamp.Quantizer(16, 1e-4), uvamp.Clipping(9)])
def test_long_runs_in_single_precision_stay_where_they_got(likelihood):
    A, x, z = draw(IIDGaussian(150, 200), count=5, noise_variance=0)
    trace = GeneralizedVAMP(A, SPARSE, likelihood, 60).trace(likelihood.sample(z.float(), 0))
    errors = error_db(trace.estimates, x).median(1).values
    assert not trace.diverged.any() and errors[-1] < max(errors[14] + 1, -100) and errors[-1] < -4


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.filterwarnings("ignore:.*diverged")  # The problem is tiny.
def test_learned_networks_start_classical_have_gradients_and_load(likelihood, tmp_path):
    A, x, z = draw(IIDGaussian(40, 30), noise_variance=0)
    y, net = likelihood.sample(z, 0), GeneralizedVAMP(A, SPARSE, likelihood, 3, learn=True)
    assert torch.equal(net(y), GeneralizedVAMP(A, SPARSE, likelihood, 3)(y))
    weights = [weight for weight in net.layers[0].parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(error_db(net(y), x).sum(), weights)
    assert torch.stack(gradients).isfinite().all() and torch.stack(gradients).any()
    uvamp.save(perturb(net), tmp_path / "net.safetensors")
    assert torch.equal(uvamp.load(tmp_path / "net.safetensors")(y), net(y))


def test_training_mends_a_wrong_likelihood():
    net = GeneralizedVAMP(
        IIDGaussian(80, 60), SPARSE, uvamp.Outliers(0.05, 0.3, 0.3), 3, learn=True
    )
    data = LikelihoodData(prior=SPARSE, likelihood=OUTLIERS, validation_size=200)
    run = fit(net, data, [Stage(steps=30, batch_size=32, learning_rate=0.2)], progress=False)
    assert run.nmse_db[-1] < run.untrained_nmse_db[-1] - 2


def test_one_bit_state_evolution_reaches_tree_amps_fixed_point():
    net = GeneralizedVAMP(None, SPARSE, Sign(), 30)
    prediction = uvamp.state_evolution(net, SPARSE, matrix=IIDGaussian(1000, 500))
    assert float(prediction.nmse_db[-1]) == pytest.approx(-18.66, abs=0.05)


def test_gaussian_state_evolution_is_vamps_under_a_wrong_prior_and_noise():
    assumed, matrix = uvamp.BernoulliGaussian(0.3, 0.3), uvamp.Haar(250, 500, condition_number=30)
    general, plain = (
        uvamp.state_evolution(net, SPARSE, 1e-4, matrix).nmse_db
        for net in (
            GeneralizedVAMP(None, assumed, GaussianNoise(1e-3), 6),
            uvamp.VAMP(None, assumed, 1e-3, 6),
        )
    )
    torch.testing.assert_close(general, plain, atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("is_complex", "denoiser", "assumed", "true"),
    [
        (False, SPARSE, THREE_BITS, THREE_BITS),
        (False, SPARSE, OUTLIERS, OUTLIERS),
        (False, SPARSE, GaussianNoise(0.01), uvamp.Clipping(0.4)),
        (False, uvamp.SoftThreshold(1.2), Sign(), Sign()),
        (True, uvamp.BernoulliGaussian(0.2, 0.8), Sign(0.05), Sign(0.01)),
    ],
)
def test_state_evolution_follows_simulation(is_complex, denoiser, assumed, true):
    net = GeneralizedVAMP(IIDGaussian(400, 800, is_complex=is_complex), denoiser, assumed, 4)
    # Exactly typical signals: their number of non-zeros is the main finite-size effect.
    x = uvamp.Gaussian().sample((100, 800), 0, torch.complex64 if is_complex else torch.float32)
    x = x * (torch.arange(800) % 10 == torch.arange(100)[:, None] % 10)
    x = x * 80**0.5 / x.norm(dim=1, keepdim=True)
    errors = (net.trace(true.sample(net.operator(x), 0)).estimates - x).abs().square().mean(-1)
    predicted = uvamp.state_evolution(net, SPARSE, likelihood=true).mse
    assert (10 * (errors.median(1).values / predicted).log10()).abs().max() < 0.5


def test_state_evolution_refuses_what_it_would_get_wrong():
    A = IIDGaussian(200, 100).sample()
    uneven = A * torch.logspace(0, -2, 200)[:, None]
    with pytest.raises(uvamp.OutsideTheory, match="does not mix"):
        uvamp.state_evolution(GeneralizedVAMP(uneven, SPARSE, Sign()), SPARSE)
