import pytest

from dpagent.lab.nova_cloud import NovaLab


@pytest.fixture(scope="package")
def cloud_lab():
    """One control plane for all these tests: it takes two minutes to start."""
    with NovaLab() as lab:
        lab.add_nova_cloud()
        yield lab
