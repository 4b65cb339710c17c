import numpy as np
import pytest
import torch

import unrolled_vamp as uvamp
from tests.problems import SPARSE, error_db
from unrolled_vamp import VAMP, IIDGaussian, Magnitude
from unrolled_vamp.training import LikelihoodData, Stage, fit

DENSE, QUIET = uvamp.Gaussian(), Magnitude(1e-5)
TALL = IIDGaussian(192, 48, is_complex=True).sample()


def measured(net, prior, count=4, likelihood=QUIET):
    operator = net.operator
    is_complex = operator.is_complex and not operator.real_signals
    x = prior.sample((count, operator.columns), 1, torch.cfloat if is_complex else torch.float)
    return x, likelihood.sample(operator(x), 2)


def errors(estimate, x):
    return error_db(QUIET.aligned(estimate, x), x)


def test_complex_gaussian_signals_come_back_from_2_4_n_magnitudes():
    likelihood = Magnitude(1e-4 * 256 / 614)
    net = VAMP(IIDGaussian(614, 256, is_complex=True), DENSE, likelihood=likelihood)
    x, y = measured(net, DENSE, 20, likelihood)
    result = uvamp.assess(net, y)
    assert net.depth == 100 and (errors(result.estimate, x) < -25).sum() >= 19
    assert torch.equal(result.reliable, errors(result.estimate, x) < -15)
    assert (
        abs(errors(result.estimate, x).median() - 10 * result.predicted_nmse.median().log10()) < 1
    )


def test_the_start_is_the_leading_eigenvector():
    net = VAMP(TALL, DENSE, likelihood=QUIET)
    y = measured(net, DENSE, 1)[1][0].double()
    q, A = (y**2 / y.square().mean()).numpy(), TALL.numpy()
    z = torch.tensor(A @ np.linalg.eigh(A.conj().T * ((q - 1) / (q + 0.2)) @ A)[1][:, -1])
    p = QUIET.start(net.make_problem(y), torch.zeros(())).value
    assert torch.vdot(p, z).abs() > 0.999 * p.norm() * z.norm()


@pytest.mark.parametrize(
    ("operator", "prior"),
    [
        (lambda: TALL.real, DENSE),
        (lambda: (TALL.real > 0) / 8, DENSE),
        (lambda: TALL[:72], SPARSE),
        (lambda: TALL[:8, :2], DENSE),
        (lambda: uvamp.RealDense(TALL[:96]), DENSE),
        (lambda: uvamp.MatrixFree.wrap(uvamp.Dense(TALL)), DENSE),
    ],
    ids=["real", "zeros and ones", "sparse", "tiny", "real signals", "matrix-free"],
)
def test_it_starts_by_itself_under_any_tall_operator(operator, prior):
    net = VAMP(operator(), prior, depth=30, likelihood=QUIET)
    x, y = measured(net, prior)
    assert errors(net(y), x).max() < -25


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_units_do_not_matter(scale):
    net = VAMP(TALL, DENSE, depth=3, likelihood=QUIET)
    y = measured(net, DENSE)[1]
    scaled = VAMP(TALL * scale, DENSE, depth=3, likelihood=Magnitude(1e-5 * scale**2))
    assert errors(scaled(y * scale), net(y)).max() < -60


def test_a_prior_with_a_mean_settles_the_sign():
    prior = uvamp.Gaussian(-1.0, 1.0)
    net = VAMP(TALL.real, prior, depth=15, likelihood=QUIET)
    x, y = measured(net, prior, 8)
    assert error_db(net(y), x).max() < -25


def test_strong_noise_is_predicted():
    net = VAMP(
        IIDGaussian(800, 100, is_complex=True), SPARSE, depth=25, likelihood=Magnitude(0.005)
    )
    x, y = measured(net, SPARSE, 20, net.likelihood)
    result = uvamp.assess(net, y)
    assert (
        abs(errors(result.estimate, x).median() - 10 * result.predicted_nmse.median().log10()) < 1.5
    )


def test_too_few_magnitudes_ask_for_a_start_and_take_one():
    net = VAMP(TALL[:48], SPARSE, depth=30, likelihood=QUIET)
    x, y = measured(net, SPARSE)
    with pytest.raises(uvamp.InputError, match=r"48 magnitudes .* start="):
        net(y)
    guess = x + 0.1**0.5 * DENSE.sample(x.shape, 3, x.dtype)
    assert errors(net(y, start=(guess, 0.1)), x).max() < -25


def test_with_neither_the_prior_nor_the_noise_known():
    net = VAMP(
        TALL, uvamp.BernoulliGaussian(0.5, 9), depth=40, likelihood=Magnitude(), self_tuning=True
    )
    x, y = measured(net, SPARSE)
    for result in (uvamp.assess(net, y), uvamp.reconstruct(TALL, y, likelihood=Magnitude())):
        assert result.reliable.all() and errors(result.estimate, x).max() < -30


def test_a_false_fixed_point_is_not_reliable():
    uneven = TALL.real[:120] * torch.logspace(0, -1, 120)[:, None]
    net = VAMP(uneven, DENSE, likelihood=QUIET, balance=False)
    x, y = measured(net, DENSE, 10)
    result = uvamp.assess(net, y)
    failed = errors(result.estimate, x) > -10
    assert failed.any() and not (failed & result.reliable).any()


def test_no_light_gives_zero():
    assert not VAMP(TALL, DENSE, depth=3, likelihood=Magnitude())(torch.zeros(192)).any()


@pytest.mark.parametrize(("is_complex", "start"), [(False, None), (True, 1.0)])
def test_state_evolution_follows_simulation(is_complex, start):
    net = VAMP(IIDGaussian(900, 300, is_complex=is_complex), DENSE, depth=3, likelihood=QUIET)
    x, y = measured(net, DENSE, 60)
    given = start and (x + DENSE.sample(x.shape, 3, x.dtype), start)
    found = errors(net.trace(y, start=given).estimates, x).median(1).values
    predicted = uvamp.state_evolution(net, DENSE, start=start and (start, start)).nmse_db
    assert (predicted - found).abs().max() < 0.5


def test_gradients_reach_the_prior_and_the_noise():
    net = VAMP(TALL, SPARSE, depth=3, likelihood=Magnitude(1e-3), learn=True)
    x, y = measured(net, SPARSE)
    weights = [weight for weight in net.layers[0].parameters() if weight.requires_grad]
    gradients = torch.stack(torch.autograd.grad(errors(net(y), x).sum(), weights))
    assert gradients.isfinite().all() and gradients.all()


def test_training_and_evaluation_look_past_the_phase():
    wrong = uvamp.BernoulliGaussian(0.7, 0.01)
    net = VAMP(TALL, wrong, depth=4, likelihood=QUIET, learn=True)
    data = LikelihoodData(prior=SPARSE, likelihood=QUIET, validation_size=50)
    run = fit(net, data, [Stage(steps=15, batch_size=8, learning_rate=0.3)], progress=False)
    assert run.nmse_db[-1] < min(run.untrained_nmse_db[-1] - 2, -10)
    net = VAMP(TALL.real, DENSE, depth=3, likelihood=QUIET)
    result = uvamp.evaluate(net, DENSE, count=100)
    assert result.median_nmse_db == pytest.approx(result.predicted_nmse_db, abs=1.5)


def test_the_picture_network_takes_magnitudes():
    x = torch.linspace(0, 1, 16).expand(16, 16)
    A = uvamp.Dense(IIDGaussian(768, 256).sample())
    optics = uvamp.MatrixFree(
        lambda x: A(x.flatten(1)), lambda y: A.adjoint(y).unflatten(1, (16, 16)), (16, 16)
    )
    net = uvamp.ImageNetwork(optics, uvamp.WaveletShrinkage(levels=2), likelihood=QUIET)
    assert error_db(net(QUIET.sample(optics(x), 0)).flatten(), x.flatten()) < -30
