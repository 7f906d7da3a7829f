import sys
from pathlib import Path

import pytest
from harness.ceph import Ceph

sys.path.insert(0, str(Path(__file__).parents[1] / "guest"))


@pytest.fixture(scope="session")
def ceph():
    with Ceph() as cluster:
        yield cluster
