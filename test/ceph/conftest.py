import pytest
from harness.ceph import Ceph


@pytest.fixture(scope="session")
def ceph():
    with Ceph() as cluster:
        yield cluster
