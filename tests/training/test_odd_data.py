"""Training data that is masked, empty, or given as a file."""

import numpy as np
import pytest
import torch

from tests.training.small import PRIOR, network, weights
from unrolled_vamp import InputError
from unrolled_vamp.training import Batch, PairData, PriorData, SignalData, Stage, fit

SIGNALS = np.random.default_rng(0).normal(size=(20, 50))


def test_masked_entries_are_refused_and_a_mask_that_hides_nothing_is_accepted():
    masked = np.ma.masked_greater(SIGNALS, 2)
    for make in (
        lambda: SignalData(signals=masked, noise_variance=0.1),
        lambda: SignalData(signals=list(masked), noise_variance=0.1),
        lambda: PairData(signals=SIGNALS, measurements=masked[:, :30]),
    ):
        with pytest.raises(InputError, match="masked"):
            make()
    data = SignalData(signals=np.ma.masked_greater(SIGNALS, 99), noise_variance=0.1)
    np.testing.assert_array_equal(data.split(network())[0], SIGNALS)


@pytest.mark.parametrize("module", [network(), torch.nn.Linear(50, 50)])
def test_an_array_without_examples_is_refused(module):
    with pytest.raises(InputError, match="at least 2 example signals, not 0"):
        fit(module, SignalData(signals=SIGNALS[:0], noise_variance=0.1))


class Filtered(PriorData):
    """Data whose every other batch is empty, as a filter may leave it."""

    def draw(self, network, count, generator):
        x, y, *_ = super().draw(network, count, generator)
        kept = count * int(torch.randint(2, (), generator=generator))
        return Batch(x[:kept], y[:kept])

    def validation(self, network, generator):
        return [self.draw(network, self.validation_size, generator) for _ in range(8)]


def test_empty_batches_spoil_neither_training_nor_validation():
    data = Filtered(prior=PRIOR, noise_variance=1e-3, validation_size=20)
    run = fit(network(), data, Stage(steps=20, batch_size=16, learning_rate=0.3), progress=False)
    assert weights(run.network).isfinite().all()
    assert run.nmse_db[-1] < run.untrained_nmse_db[-1] - 2


def test_a_run_with_nothing_to_validate_on_is_refused():
    class Nothing(PriorData):
        def validation(self, network, generator):
            return [self.draw(network, 0, generator)]

    with pytest.raises(InputError, match="Nothing gave no signals to validate"):
        fit(network(), Nothing(prior=PRIOR, noise_variance=1e-3))


def test_reading_a_file_does_not_change_the_settings_that_a_resumed_run_compares(tmp_path):
    np.save(tmp_path / "x.npy", SIGNALS)
    data = SignalData(signals=tmp_path / "x.npy", noise_variance=0.1)
    before = data.describe()
    data.split(torch.nn.Linear(50, 50))
    assert data.describe() == before
