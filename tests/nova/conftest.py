import pytest

from dpagent.lab.nova_cloud import NovaLab


def pytest_itemcollected(item):
    """A mark on a class would lose to that of its base."""
    item.add_marker(pytest.mark.timeout(3600))


@pytest.fixture(scope="package")
def cloud_lab():
    """One control plane for all these tests: it takes two minutes to start."""
    with NovaLab() as lab:
        lab.add_nova_cloud()
        yield lab
