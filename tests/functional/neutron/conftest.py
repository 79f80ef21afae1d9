import pytest

from dpagent.lab.lab import Lab


@pytest.fixture(scope="package")
def cloud_lab():
    """One control plane for all these tests: it takes most of a minute to start."""
    with Lab() as lab:
        lab.add_cloud()
        yield lab
