import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from threadpoolctl import threadpool_limits

if "PYTEST_XDIST_WORKER" in os.environ:  # The workers fill the cores, and spinning threads clash.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    threadpool_limits(1)

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    """Spare each garbage collection a walk through all that has been imported."""
    gc.freeze()


@pytest.fixture(scope="session")
def shared_data():
    """The folder of outside data, which is not part of the project."""
    folder = os.environ.get("UNROLLED_VAMP_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set UNROLLED_VAMP_DATA to the folder of outside test data")
    return Path(folder).resolve()
