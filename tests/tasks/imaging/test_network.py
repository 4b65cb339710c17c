"""The network for pictures: untrained around wavelet shrinkage, and as shipped."""

import functools
import itertools

import pytest
import torch

import unrolled_vamp as uvamp
from tests.tasks.imaging.instruments import coils
from unrolled_vamp.io.shipped import shipped_checkpoints
from unrolled_vamp.operators.transforms import patterns
from unrolled_vamp.tasks.imaging.operator_features import OperatorFeatures
from unrolled_vamp.tasks.imaging.start import ImageState

SHAPE = (62, 67)
BLOCK_MATRIX = uvamp.RowOrthogonal(64, 256).sample()
OPERATORS = {
    "scrambled": uvamp.ScrambledDCT(SHAPE, 0.2),
    "blocks": uvamp.Blockwise(BLOCK_MATRIX, 16, SHAPE),
    "blocks of 0 and 1": uvamp.Blockwise((BLOCK_MATRIX > 0) / 8, 16, SHAPE),
    "variable density": uvamp.MaskedFourier(patterns.variable_density_mask(SHAPE, 0.25), True),
    "Cartesian": uvamp.MaskedFourier(patterns.cartesian_mask(SHAPE, 0.3), real=True),
    "blur": uvamp.Convolution(patterns.gaussian_kernel(1.6), SHAPE),
    "motion": uvamp.Convolution(patterns.motion_kernel(11, 30), SHAPE),
    "pixels": uvamp.Mask(patterns.random_mask(SHAPE, 0.3)),
}


@functools.cache
def shipped():
    return uvamp.load("image")


@functools.cache
def picture():
    pixels = pytest.importorskip("skimage.data").coins()  # Not trained on.
    return torch.tensor(pixels[90:214:2, 20:154:2]) / 255


def measure(operator, x, deviation=0.01):
    y = operator(x)
    noise = torch.randn(y.shape, dtype=y.dtype, generator=torch.Generator().manual_seed(0))
    return y + deviation * noise


def psnr(estimate, x):
    return float(-10 * (estimate - x).abs().square().mean().log10())


def wavelets(depth=3, **options):
    return uvamp.ImageNetwork(None, uvamp.WaveletShrinkage(), depth=depth, **options)


@pytest.mark.parametrize("name", OPERATORS)
def test_the_probe_knows_which_operators_mix_whatever_their_class(name):
    operator, mixes = OPERATORS[name], name.startswith(("scrambled", "blocks"))
    assert (
        OperatorFeatures(operator).mixes
        == OperatorFeatures(uvamp.MatrixFree.wrap(operator)).mixes
        == mixes
    )


@pytest.mark.parametrize("deviation", [0, 0.3])
def test_patterns_of_zeros_and_ones_do_as_well_as_centred_ones(deviation):
    bits, x = (uvamp.IIDGaussian(256, 1024).sample() > 0).float(), picture()[:32, :32]
    plain, centred = (
        psnr(shipped()(measure(operator, x, deviation), operator, deviation**2), x)
        for operator in (uvamp.Blockwise(each, 32, (32, 32)) for each in (bits, bits - 0.5))
    )
    assert plain > centred - 0.3


def test_a_run_that_diverges_is_flagged_though_it_fits_y():
    operator = OPERATORS["scrambled"]
    net = uvamp.ImageNetwork(operator, lambda r: r.roll(1, -1), depth=4)
    with pytest.warns(UserWarning, match="diverged"):
        net(operator(picture()))
    assert net.trace(operator(picture())).diverged[-1]


def test_shipped_network_keeps_what_is_measured_without_noise_and_takes_no_pictures():
    operator, x = uvamp.Mask(torch.ones(SHAPE)), picture()
    assert psnr(shipped()(x, operator, 0), x) > 80
    assert shipped()(x[None][:0], operator).shape == (0, *SHAPE)


def test_blocks_do_not_mix_as_a_whole():
    assert not OperatorFeatures(uvamp.MatrixFree.wrap(OPERATORS["blocks"], groups=None)).mixes


@pytest.mark.parametrize("name", OPERATORS)
def test_shipped_network_beats_wavelets_which_beat_the_adjoint(name):
    operator, x = OPERATORS[name], picture()
    y = measure(operator, x)
    scores = [psnr(net(y, operator, 1e-4), x) for net in (shipped(), wavelets(12))]
    assert scores[0] > scores[1] > psnr(operator.adjoint(y), x)


@pytest.mark.parametrize("name", ["scrambled", "blocks", "variable density", "blur", "pixels"])
def test_shipped_network_finds_the_noise_and_its_own_error(name):
    operator, x = OPERATORS[name], picture()
    y = torch.stack([measure(operator, x, 0.05), measure(operator, x, 3e-4)])
    told, checked = shipped()(y, operator, [0.05**2, 3e-4**2]), uvamp.assess(shipped(), y, operator)
    # Under an operator that mixes, this noise is below the picture's own error.
    if not OperatorFeatures(operator).mixes:
        assert 0.5 < checked.noise_variance[0] / 0.05**2 < 2
    for each, estimate, variance in zip(told, checked.estimate, checked.variance, strict=True):
        assert psnr(estimate, x) > psnr(each, x) - 0.5
        assert 0.85 < ((estimate - x).square() < 1.96**2 * variance).float().mean() < 0.995


@pytest.mark.parametrize("faint", [0.05, 0.3, None])
def test_uneven_noise_under_a_scrambled_operator_costs_little_untold(faint):
    operator, x = uvamp.ScrambledDCT(SHAPE, 0.3), picture()
    places = torch.linspace(0, 1, operator.rows)
    weights = 10 ** (2 * places - 1) if faint is None else torch.where(places < faint, 1e-6, 1.0)
    y = operator(x) + (measure(operator, x, 0.04) - operator(x)) / weights.sqrt()
    told, untold = (shipped()(y, operator, noise, weights=weights) for noise in (0.04**2, None))
    assert psnr(untold, x) > psnr(told, x) - 0.5


def test_a_wrong_kernel_counts_as_noise_and_the_right_one_does_not():
    x = torch.tensor(pytest.importorskip("skimage.data").coins()[80:254, 20:194]) / 255
    kernel = patterns.motion_kernel(11, 30)
    # The hand slows down along its path, which the given kernel does not know.
    true = kernel * torch.linspace(0.1, 1.9, len(kernel)) ** 2
    given, camera = (uvamp.Blur(k / k.sum(), [175 - n for n in k.shape]) for k in (kernel, true))
    y = torch.stack([measure(given, x, 0.002), measure(camera, x, 0.002)])
    second = list(itertools.islice(shipped().runs(shipped().make_problem(y, given)), 2))[-1]
    right, wrong = second.state.get(ImageState).noise_floor.sqrt().flatten()
    assert right < 0.002 and 3 * 0.002 < wrong < (y[1] - given(x)).std()


def test_the_error_map_puts_a_pictures_error_in_its_hole():
    mask = torch.ones(SHAPE)
    mask[20:40, 25:45] = 0
    checked = uvamp.assess(shipped(), measure(uvamp.Mask(mask), picture()), uvamp.Mask(mask))
    ratio = checked.variance.sum() / (checked.estimate - picture()).square().sum()
    assert 0.25 < ratio < 4 and checked.variance[mask == 0].sum() > 0.8 * checked.variance.sum()


def test_zeros_off_a_mask_that_only_the_function_knows_do_not_hide_the_noise():
    exact = OPERATORS["pixels"]
    y = exact.check_measurements(measure(exact, picture(), 0.05))
    found = uvamp.assess(shipped(), y, uvamp.MatrixFree.wrap(exact)).noise_variance
    assert 0.5 < found / 0.05**2 < 2


@pytest.mark.filterwarnings("error")
def test_slightly_wrong_coil_maps_are_no_outliers_but_a_spike_is():
    x, maps = picture()[:48, :48], torch.tensor(coils((48, 48)), dtype=torch.complex64)
    mask = torch.fft.fftshift(patterns.variable_density_mask(x.shape, 0.3))
    gains = torch.tensor([1.01, 0.99, 1.01, 0.99])[:, None, None]
    y = (mask * measure(uvamp.MultiCoil(gains * maps, mask), x)).repeat(2, 1, 1, 1)
    y[1, 0, 4, mask[4].nonzero()[0]] += 0.3
    verdict = uvamp.assess(shipped(), y, uvamp.MultiCoil(maps, mask)).verdict
    assert verdict.tolist() == [uvamp.Verdict.RELIABLE, uvamp.Verdict.OUTLIERS]


def test_several_coils_show_the_noise_and_nothing_lies_outside_their_maps():
    inside = torch.hypot(torch.linspace(-1, 1, 62)[:, None], torch.linspace(-1, 1, 67)) < 1
    turns = torch.arange(4)[:, None, None] * torch.linspace(0, 2, 62)[:, None]
    mask = torch.fft.fftshift(patterns.cartesian_mask(SHAPE, 0.4))
    scanner, x = uvamp.MultiCoil(torch.polar(inside / 2, turns), mask), picture() * inside * 1j
    y = measure(scanner, x, 0.02)
    checked = uvamp.assess(shipped(), y, scanner)
    assert 0.8 < checked.noise_variance / 0.02**2 < 1.3
    assert not checked.estimate[~inside].any() and not checked.variance[~inside].any()
    assert psnr(checked.estimate, x) > psnr(scanner.adjoint(y), x) + 5
    by_hand = uvamp.MatrixFree(scanner, scanner.adjoint, SHAPE, support=inside, iterations=10)
    estimate = shipped()(scanner.check_measurements(y), by_hand)
    assert psnr(estimate, x) > psnr(checked.estimate, x) - 0.3 and not estimate[~inside].any()


def test_shipped_network_is_small_and_frozen():
    assert shipped_checkpoints()["image"].stat().st_size < 4_000_000
    assert not any(weight.requires_grad for weight in shipped().parameters())


def test_shipped_network_follows_its_state_evolution():
    x = torch.tensor(pytest.importorskip("skimage.data").coins()[None, 90:218, 20:148]) / 255
    operator = uvamp.ScrambledDCT((128, 128), 0.25)
    measured = (shipped().trace(operator(x), operator).estimates - x).square().mean((1, 2, 3))
    predicted = uvamp.state_evolution(shipped(), x, 0.0, matrix=operator).mse
    assert (10 * (measured / predicted).log10()).abs().max() < 1


def test_under_a_scrambled_operator_it_is_plain_vamp():
    operator = OPERATORS["scrambled"]
    plain = uvamp.VAMP(
        operator, uvamp.WaveletShrinkage(), 1e-4, 3, measure_variance=True, final_lmmse=True
    )
    y = measure(operator, picture())
    torch.testing.assert_close(wavelets()(y, operator, 1e-4), plain(y))


@pytest.mark.parametrize("name", ["scrambled", "blocks", "blur", "pixels"])
def test_matrix_free_does_as_well_as_exact(name):
    exact, x = OPERATORS[name], picture()
    y = exact.check_measurements(measure(exact, x))
    scores = [psnr(wavelets()(y, each, 1e-4), x) for each in (exact, uvamp.MatrixFree.wrap(exact))]
    assert scores[1] == pytest.approx(scores[0], abs=0.3)


@pytest.mark.parametrize("name", ["blocks", "variable density", "blur"])
def test_units_precision_and_the_rest_of_the_batch_do_not_matter(name):
    operator, net = OPERATORS[name], wavelets()
    y = measure(operator, picture().double())
    alone = net(y, operator, 1e-4)
    batch = torch.stack([255 * y, 0 * y, torch.nan * y])
    scaled, blank, _ = net(batch, operator, 255**2 * 1e-4)
    torch.testing.assert_close(scaled / 255, alone, atol=1e-4, rtol=0)
    assert not blank.any()
    assert net.trace(batch, operator).diverged[-1].tolist() == [False, False, True]


def test_a_blur_finds_the_noise_that_it_was_not_told():
    operator, x = OPERATORS["blur"], picture()
    y = measure(operator, x, 0.03)
    told, untold = (psnr(wavelets()(y, operator, noise), x) for noise in (0.03**2, None))
    assert untold == pytest.approx(told, abs=0.1)


def test_fourier_samples_give_a_real_picture_only_if_they_show_one():
    operator, x = uvamp.MaskedFourier(patterns.variable_density_mask(SHAPE, 0.4)), picture()
    assert not wavelets()(measure(operator, x), operator, 1e-4).is_complex()
    turned = torch.polar(x, torch.linspace(-0.1, 0.1, SHAPE[1]))
    y = measure(operator, turned)
    assert psnr(wavelets()(y, operator, 1e-4), turned) > psnr(operator.adjoint(y), turned)
    assert wavelets()(y, operator, 1e-4).is_complex()


def test_a_noisy_real_picture_is_seen_as_real_untold_and_beside_a_complex_one():
    operator, x = uvamp.MaskedFourier(patterns.variable_density_mask(SHAPE, 0.4)), picture()
    y = measure(operator, torch.stack([x, torch.polar(x, torch.linspace(0, 1, SHAPE[1]))]), 0.05)
    real, turned, both = (wavelets()(each, operator) for each in (*y, y))
    assert not real.is_complex() and turned.is_complex()
    torch.testing.assert_close(both, torch.stack([real, turned]), atol=1e-5, rtol=0)


def test_an_operator_is_probed_once():
    calls, mask = [], patterns.random_mask((16, 16), 0.5)
    operator = uvamp.MatrixFree(lambda x: calls.append(1) or mask * x, lambda y: mask * y, (16, 16))
    counts = []
    for _ in range(3):
        calls.clear()
        with torch.inference_mode(not counts):
            wavelets(1)(mask * picture()[:16, :16], operator)
        counts.append(len(calls))
    assert counts[0] > counts[1] == counts[2]
    wavelets(1, learn=True)(mask * picture()[:16, :16], operator).sum().backward()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["scrambled", "blocks", "blur"])
def test_no_light_gives_a_black_picture_and_no_warning(name):
    operator = OPERATORS[name]
    assert not shipped()(torch.zeros(operator.output_shape), operator).any()


def test_colour_gains_on_channels_one_by_one():
    operator, x = OPERATORS["scrambled"], picture() + torch.tensor([0.1, 0, -0.1])[:, None, None]
    y = measure(operator, x)
    assert psnr(wavelets().colour(y, operator, 1e-4), x) > psnr(wavelets()(y, operator, 1e-4), x)
    with pytest.raises(uvamp.InputError, match="must end in"):
        wavelets().colour(y[:2], operator)


@pytest.mark.parametrize("name", ["blocks", "blur"])
def test_a_fixed_operator_is_saved_with_the_network(name, tmp_path):
    operator = OPERATORS[name]
    y = measure(operator, picture())
    uvamp.save(shipped().for_operator(operator, 1e-4), tmp_path / "model.safetensors")
    assert torch.equal(uvamp.load(tmp_path)(y), shipped()(y, operator, 1e-4))


def test_a_centred_fourier_mask_gets_a_warning():
    mask = torch.fft.fftshift(patterns.variable_density_mask(SHAPE, 0.05, centre=1))
    operator = uvamp.MaskedFourier(mask)
    with pytest.warns(UserWarning, match="ifftshift"):
        wavelets()(operator(picture()), operator)


def test_a_matrix_on_vectors_is_refused_with_the_mend():
    with pytest.raises(uvamp.InputError, match="Blockwise"):
        wavelets()(torch.ones(64), BLOCK_MATRIX)


@pytest.mark.filterwarnings("ignore:.*diverged")  # One variance must fail.
def test_subband_variances_rescue_fourier_sampling():
    scanner, basis, x = (
        OPERATORS["variable density"],
        uvamp.WaveletBasis(SHAPE, "haar", 2),
        picture(),
    )
    y, operator = scanner.check_measurements(measure(scanner, x)), uvamp.InBasis(scanner, basis)
    by_subband = uvamp.MatrixFree.wrap(operator, groups=basis.subbands, tolerance=1e-3)
    one, many = (
        psnr(basis(uvamp.VAMP(each, uvamp.SoftThreshold(), 1e-4, 3)(y)), x)
        for each in (operator, by_subband)
    )
    assert one < 10 < 18 < many
