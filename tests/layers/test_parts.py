"""What the parts give together, with no code of their own."""

import pytest
import torch

import unrolled_vamp as uvamp
from tests.problems import SPARSE, error_db
from unrolled_vamp.layers.onsager import Onsager
from unrolled_vamp.layers.tuning import Tuning

WRONG = uvamp.BernoulliGaussian(0.4, 30.0)


def measured(operator, likelihood, prior=SPARSE, count=16, dtype=torch.float32):
    x = prior.sample((count, *operator.input_shape), 1, dtype)
    return x, likelihood.sample(operator(x), 2)


def unit(x):
    return x / x.norm(dim=-1, keepdim=True)


@pytest.mark.parametrize("guess", [(0.05, 0.3, 0.3), (0.0, 0.001, 1e4)])
@pytest.mark.parametrize("truth", [(2e-4, 0.05, 2.0), (2e-5, 0.1, 500.0)])
def test_outliers_are_tuned_from_wrong_guesses(truth, guess):
    A, true = uvamp.Dense(uvamp.IIDGaussian(250, 500).sample()), uvamp.Outliers(*truth)
    x, y = measured(A, true)
    told = uvamp.VAMP(A, SPARSE, depth=30, likelihood=true)(y)
    tuned = uvamp.VAMP(A, WRONG, depth=50, likelihood=uvamp.Outliers(*guess), self_tuning=True)(y)
    assert error_db(tuned, x).median() < error_db(told, x).median() + 1.5
    found = uvamp.reconstruct(A, y, likelihood=uvamp.Outliers(*guess))
    assert error_db(found.estimate, x).median() < error_db(told, x).median() + 1.5
    assert found.reliable.all()


def test_reconstruct_takes_signs_and_does_not_vouch_for_the_size():
    A = uvamp.Dense(uvamp.IIDGaussian(600, 300).sample())
    x, y = measured(A, uvamp.Sign())
    told = uvamp.GeneralizedVAMP(A, SPARSE, uvamp.Sign(), 30)(y)
    found = uvamp.reconstruct(A, y > 0, likelihood=uvamp.Sign())
    errors = [error_db(unit(each), unit(x)).median() for each in (found.estimate, told)]
    assert errors[0] < errors[1] + 1.5 and not found.reliable.any()


def tunable_problems():
    matrix = uvamp.IIDGaussian(200, 400).sample()
    mask, taps = uvamp.patterns.random_mask(400, 0.5), uvamp.Gaussian(0, 1 / 400).sample(400, 0)
    yield uvamp.MaskedFourier(mask), SPARSE, WRONG
    yield uvamp.MaskedFourier(mask, real=True), SPARSE, WRONG
    yield uvamp.Convolution(taps, 400), SPARSE, WRONG
    yield uvamp.MatrixFree.wrap(uvamp.Dense(matrix)), SPARSE, WRONG
    yield uvamp.RealDense(uvamp.IIDGaussian(100, 400, is_complex=True).sample()), SPARSE, WRONG
    yield uvamp.Dense(matrix * torch.logspace(-0.5, 0.5, 400)), SPARSE, WRONG
    yield (
        uvamp.MultipleVectors(matrix[:80], 4),
        uvamp.JointlySparse(0.1),
        uvamp.JointlySparse(0.02, 9),
    )


@pytest.mark.parametrize(("operator", "prior", "guess"), list(tunable_problems()))
def test_self_tuning_finds_the_noise_under_any_operator(operator, prior, guess):
    dtype = torch.cfloat if operator.is_complex and not operator.real_signals else torch.float
    x, y = measured(operator, uvamp.GaussianNoise(1e-4), prior, 6, dtype)
    told = uvamp.VAMP(operator, prior, 1e-4, 30, damping=0.7)(y)
    last = uvamp.VAMP(operator, guess, depth=40, self_tuning=True).trace(y).states[-1]
    errors = [error_db(each.flatten(1), x.flatten(1)).median() for each in (last.estimate, told)]
    assert errors[0] < errors[1] + 1
    assert float(last.noise_variance.median()) == pytest.approx(1e-4, rel=0.3)


def test_a_likelihood_takes_a_start():
    A, quantizer = uvamp.Dense(uvamp.IIDGaussian(150, 200).sample()), uvamp.Quantizer(4, 0.12)
    x, y = measured(A, quantizer)
    net = uvamp.GeneralizedVAMP(A, SPARSE, quantizer, depth=3)
    start = uvamp.Message(x + 0.03 * uvamp.Gaussian().sample(x.shape, 3), torch.full((16,), 1e-3))
    assert error_db(net(y, start=start), x).median() < error_db(net(y), x).median() - 2
    assert torch.equal(net.trace(y, start=None).estimates[-1], net(y))


def test_a_noise_variance_beside_a_likelihood_replaces_its_own():
    A = uvamp.Dense(uvamp.IIDGaussian(60, 30).sample())
    _, y = measured(A, uvamp.Sign())
    beside = uvamp.VAMP(A, SPARSE, 0.1, likelihood=uvamp.Sign(7.0))
    assert torch.equal(beside(y), uvamp.VAMP(A, SPARSE, likelihood=uvamp.Sign(0.1))(y))
    assert beside.likelihood.noise_variance == 0.1


@pytest.mark.parametrize("kind", ["scrambled", "blocks", "mask"])
def test_the_picture_denoiser_works_under_a_quantizer(kind):
    from skimage import data

    x = torch.tensor(data.coins()[96:144, :48]) / 255 - 0.4
    operator = {
        "scrambled": uvamp.ScrambledDCT(x.shape, 0.5),
        "blocks": uvamp.Blockwise(uvamp.RowOrthogonal(288, 576).sample() * 0.7, 24, x.shape),
        "mask": uvamp.Mask(uvamp.patterns.random_mask(x.shape, 0.7)),
    }[kind]
    quantizer, denoiser = uvamp.Quantizer(3, 0.1), uvamp.load("image").denoiser
    y = quantizer.sample(operator(x))
    nets = [uvamp.ImageNetwork(operator, denoiser, likelihood=quantizer)]
    if kind == "scrambled":
        nets.append(uvamp.VAMP(operator, denoiser, likelihood=quantizer))
    for net in nets:
        assert error_db(net(y).flatten(), x.flatten()) < -12


def test_a_stack_built_by_hand_uses_every_part():
    A, likelihood = uvamp.IIDGaussian(60, 100).sample(), uvamp.Clipping(0.5, noise_variance=1e-4)
    _, y = measured(uvamp.Dense(A), likelihood)
    for options, parts in [
        ({"final_lmmse": True}, {"final": uvamp.LMMSEStage()}),
        ({"measure_variance": True}, {"rule": Onsager(measure_variance=True)}),
        ({"damping": 0.6}, {"rule": Onsager(uvamp.Tunable(0.6))}),
    ]:
        net = uvamp.VAMP(A, SPARSE, 1e-4, depth=3, likelihood=likelihood)
        plain = net(y)
        for k in range(3):
            net.layers[k] = uvamp.VAMPLayer(SPARSE, likelihood=likelihood, **parts)
        built = uvamp.VAMP(A, SPARSE, depth=3, likelihood=likelihood, **options)
        torch.testing.assert_close(net(y), built(y))
        assert not torch.allclose(net(y), plain)
    with pytest.raises(uvamp.InputError, match="measure_variance"):
        uvamp.VAMPLayer(SPARSE, rule=Onsager(measure_variance=True), tuning=Tuning())
    with pytest.raises(uvamp.InputError, match="likelihood"):
        uvamp.VAMPLayer(SPARSE, noise=uvamp.Tunable(1.0))


SIZE = 4096
JOINT, OUTLIERS = uvamp.JointlySparse(0.1), uvamp.Outliers(2e-4, 0.05, 2.0)


@pytest.mark.parametrize(
    ("prior", "truth", "options"),
    [
        (SPARSE, None, {"denoiser": WRONG, "self_tuning": True}),
        (SPARSE, uvamp.Quantizer(3, 0.2), {"damping": 0.7}),
        (SPARSE, OUTLIERS, {"likelihood": uvamp.Outliers(0.05, 0.3, 0.3), "self_tuning": True}),
        (JOINT, None, {"noise_variance": 1e-4}),
    ],
    ids=["self-tuning", "damped likelihood", "tuned likelihood", "jointly sparse"],
)
def test_state_evolution_covers_it(prior, truth, options):
    operator = uvamp.ScrambledDCT(SIZE, 0.25 if prior is JOINT else 0.5)
    operator = uvamp.MultipleVectors(operator, 4) if prior is JOINT else operator
    net = uvamp.VAMP(operator, depth=12, **({"denoiser": prior, "likelihood": truth} | options))
    x, y = measured(operator, truth or uvamp.GaussianNoise(1e-4), prior, count=150)
    errors = (net.trace(y).estimates - x).flatten(2).square().mean(2).median(1).values
    predicted = uvamp.state_evolution(net, prior, None if truth else 1e-4, likelihood=truth).mse
    assert (10 * (errors / predicted).log10()).abs().max() < 0.5
