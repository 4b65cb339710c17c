from collections import deque
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch

import unrolled_vamp as uvamp
from unrolled_vamp.core.tensors import as_tensor
from unrolled_vamp.training import SignalData

pytestmark = pytest.mark.filterwarnings("ignore:.*MaskedTensor")


class Variable:
    """Reads as a masked array, as a netCDF variable does."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


VALUES = np.array([[1.0, -999.0], [3.0, 4.0]])
MASKED = {
    "NumPy": lambda marker: np.ma.masked_equal(VALUES, marker),
    "list": lambda marker: list(np.ma.masked_equal(VALUES, marker)),
    "nested": lambda marker: [list(row) for row in np.ma.masked_equal(VALUES, marker)],
    "deque": lambda marker: deque(np.ma.masked_equal(VALUES, marker)),
    "variable": lambda marker: Variable(np.ma.masked_equal(VALUES, marker)),
    "torch": lambda marker: torch.masked.masked_tensor(
        torch.tensor(VALUES), torch.tensor(VALUES) != marker
    ),
}
NET = uvamp.VAMP(np.eye(2), uvamp.Gaussian(), 0.1, depth=1)
USES = [
    NET,
    lambda array: NET(VALUES, array),
    lambda array: uvamp.reconstruct(array, VALUES),
    lambda array: uvamp.detect(array, VALUES, uvamp.QAM(4), 0.1),
    lambda array: uvamp.Convolution(array, (8, 8)),
    lambda array: SignalData(signals=array, noise_variance=0),
    lambda array: uvamp.train_automatically(np.eye(2), array, 0.1),
]


@pytest.mark.parametrize("make", MASKED.values(), ids=MASKED)
def test_masked_entries_are_refused_and_an_empty_mask_is_not(make):
    for use in USES:
        with pytest.raises(uvamp.InputError, match="masked entries"):
            use(make(-999))
    assert np.array_equal(as_tensor(make(0)), VALUES)


@pytest.mark.parametrize("make", MASKED.values(), ids=MASKED)
@pytest.mark.filterwarnings("ignore:.*cannot determine")  # The matrix is the identity.
def test_a_masked_entry_of_y_is_a_missing_measurement(make):
    for result in (uvamp.assess(NET, make(-999)), uvamp.reconstruct(np.eye(2), make(-999))):
        assert result.missing.tolist() == [1, 0] and result.estimate.abs().max() < 5


def test_columns_of_any_numeric_kind_give_their_numbers():
    columns = [
        pd.Series([True, False]),
        pd.Series([True, False], dtype="boolean"),
        pd.Series([1, 0], dtype="Int64"),
        pd.Series([1, 0], dtype="Float32"),
        pd.Series([1.0, 0.0], dtype="category"),
        pd.Series([1.0, 0.0], dtype="Sparse[float]"),
        pd.Series([Decimal(1), 0], dtype=object),
    ]
    assert all(as_tensor(column).tolist() == [1, 0] for column in columns)
    frame = pd.concat([*columns, pd.Series([0.1, 0.2])], axis=1, keys=["same name"] * 8)
    for table in (frame, frame.to_numpy()):
        assert as_tensor(table).tolist() == [[1] * 7 + [0.1], [0] * 7 + [0.2]]


def test_a_frame_keeps_its_precision_and_its_imaginary_parts():
    frame = pd.DataFrame({"a": np.array([1j, 2], np.complex64), "flag": [True, False]})
    torch.testing.assert_close(as_tensor(frame), torch.tensor([[1j, 1], [2, 0]]))


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ([1.0, np.nan], "missing value .* row second"),
        (pd.array([1, None], "Int64"), "missing value .* row second"),
        (["1.5", "2.5"], "not numbers"),
        ([1, "two"], "not numbers"),
        (pd.Categorical(["low", "high"]), "not numbers"),
        (pd.to_datetime(["2020-01-01", "2020-01-02"]), "not numbers"),
        (pd.to_timedelta([1, 2], "s"), "not numbers"),
    ],
)
def test_a_column_without_numbers_is_named(values, words):
    frame = pd.DataFrame({"good": [1.0, 2.0], "dose": values}, index=["first", "second"])
    for table in (frame, frame["dose"]):
        with pytest.raises(uvamp.InputError, match=f"A: column 'dose' .*{words}"):
            as_tensor(table, "A")


@pytest.mark.parametrize("array", [None, [1, None], ["1"], [[1], [1, 2]], {"a": 1}, print])
def test_other_things_are_refused(array):
    with pytest.raises(uvamp.InputError, match="array of numbers"):
        as_tensor(array)
