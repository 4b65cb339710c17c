import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared_data():
    """The folder of outside data, which is not part of the project."""
    folder = os.environ.get("UNROLLED_VAMP_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set UNROLLED_VAMP_DATA to the folder of outside test data")
    return Path(folder).resolve()
