import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from unrolled_vamp.training.split import split_examples


def split(x, fraction=0.1):
    return (rows.numpy() for rows in split_examples(torch.tensor(x.copy()), fraction))


def assert_shares_no_sample(x, places, least_kept):
    """``places`` holds, for each entry of x, where in the recording it came from."""
    training, validation = split(x)
    assert not np.isin(places[training], places[validation]).any()
    assert len(training) >= least_kept * len(x)


def standardized(x):
    return (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)


RECORDINGS = {
    "noise": lambda rng, n: rng.normal(size=n),
    "walk": lambda rng, n: rng.normal(size=n).cumsum(),
    "bits": lambda rng, n: 1.0 * (rng.random(n) < 0.5),
    "spikes": lambda rng, n: rng.normal(size=n) * (rng.random(n) < 0.05),
    "ramp": lambda rng, n: np.arange(1.0 * n),
    "complex": lambda rng, n: rng.normal(size=(n, 2)) @ [1, 1j],
}


@pytest.mark.parametrize("kind", RECORDINGS)
@pytest.mark.parametrize("hop", [1, 5, 32, 48, -7])
def test_overlapping_windows_do_not_leak(kind, hop):
    recording = RECORDINGS[kind](np.random.default_rng(0), 600 * abs(hop))
    places = sliding_window_view(np.arange(len(recording)), 64)[::hop]
    assert_shares_no_sample(recording[places], places, 0.65)


@pytest.mark.parametrize("change", [standardized, lambda x: x + 0.01 * np.sin(1e6 * x.cumsum(0))])
def test_windows_that_were_changed_after_cutting_do_not_leak(change):
    places = sliding_window_view(np.arange(5000), 64)[::8]
    recording = np.random.default_rng(0).normal(size=5000).cumsum()
    assert_shares_no_sample(change(recording[places]), places, 0.7)


@pytest.mark.parametrize("hop", [2, 16, 40])
def test_shuffled_windows_do_not_leak(hop):
    rng = np.random.default_rng(0)
    recording = (20 * rng.normal(size=1000 * hop).cumsum()).round()
    places = rng.permutation(sliding_window_view(np.arange(len(recording)), 64)[::hop])
    assert_shares_no_sample(recording[places], places, 0.4)


def test_windows_of_a_known_reach_validate_on_the_last_stretch():
    training, validation = split_examples(torch.zeros(100, 8), 0.1, reach=5)
    assert training.tolist() == [*range(85)] and validation.tolist() == [*range(90, 100)]


def test_overlapping_windows_validate_on_the_end_of_each_recording():
    recordings = np.random.default_rng(0).normal(size=(2, 2060))
    windows = sliding_window_view(recordings, 64, 1)[:, ::4]
    assert list(split(windows[0]))[1].tolist() == [*range(450, 500)]
    _, validation = split(windows.reshape(-1, 64))
    assert set(validation // 500) == {0, 1} and (validation % 500 >= 430).all()


def test_patches_and_interleaved_leads_do_not_leak():
    picture, places = np.random.default_rng(0).random(200**2), np.arange(200**2)
    patches = sliding_window_view(places.reshape(200, 200), (8, 8))[::4, ::4]
    leads = sliding_window_view(places.reshape(-1, 4), 64, axis=0)[::16]
    for windows in (patches, leads):
        assert_shares_no_sample(picture[windows.reshape(-1, 64)], windows.reshape(-1, 64), 0.65)


def test_a_real_recording_does_not_leak(shared_data):
    x = np.load(shared_data / "ecg" / "train.npz")["x"]
    assert np.array_equal(x[1:, :-16], x[:-1, 16:])
    assert_shares_no_sample(x, 16 * np.arange(len(x))[:, None] + np.arange(256), 0.8)


def test_a_shuffled_real_recording_does_not_leak(shared_data):
    x = np.load(shared_data / "ecg" / "train.npz")["x"]
    order = np.random.default_rng(0).permutation(len(x))
    assert_shares_no_sample(x[order], 16 * order[:, None] + np.arange(256), 0.7)


def test_each_of_several_recordings_trains_and_validates():
    recordings = np.random.default_rng(0).normal(size=(5, 1660))
    training, validation = split(sliding_window_view(recordings, 64, 1)[:, ::4].reshape(-1, 64))
    assert np.bincount(training // 400).min() > 250 and len(set(validation // 400)) == 5


@pytest.mark.parametrize(("classes", "size"), [(2, 200), (10, 100), (100, 12), (200, 4)])
@pytest.mark.parametrize("kind", ["subspace", "shifted copy", "copy"])
def test_sorted_classes_all_train_and_lose_no_example(classes, size, kind):
    rng = np.random.default_rng(0)
    make = {
        "subspace": lambda basis: rng.normal(size=3) @ basis,
        "shifted copy": lambda basis: np.roll(basis[0], rng.integers(48)),
        "copy": lambda basis: basis[0],
    }[kind]
    x = np.array([make(basis) for basis in rng.normal(size=(classes, 3, 48)) for _ in range(size)])
    training, validation = split(x)
    assert len(training) + len(validation) == len(x)
    assert np.bincount(training // size, minlength=classes).min() >= 0.75 * size
    assert len(set(validation // size)) >= 0.75 * min(classes, len(validation))


def test_classes_that_take_turns_all_validate():
    _, validation = split(np.random.default_rng(0).normal(size=(1000, 8)))
    assert np.bincount(validation % 10, minlength=10).min() >= 5


@given(st.integers(2, 150), st.integers(1, 80), st.integers(1, 90), st.floats(0.01, 0.99))
def test_any_examples_leave_some_on_each_side(count, length, hop, fraction):
    recording = np.random.default_rng(0).normal(size=count * hop + length)
    training, validation = split(sliding_window_view(recording, length)[::hop][:count], fraction)
    assert len(validation) == min(count - 1, np.ceil(fraction * count))
    assert len(training) >= min(2, count - len(validation)) and not set(training) & set(validation)
