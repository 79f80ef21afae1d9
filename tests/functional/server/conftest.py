import pytest

from dpagent.lab.plugin_cloud import PluginLab
from tests.devstack.stack import STACK, Stack


@pytest.fixture(scope="package")
def cloud_lab(tmp_path_factory):
    """One control plane for all these tests. It loads the plugin by the options that devstack would write."""
    stack = Stack(tmp_path_factory.mktemp("devstack"))
    stack.run(*STACK)
    with PluginLab() as lab:
        lab.add_plugin_cloud(stack.options("neutron.conf"))
        yield lab


@pytest.fixture(scope="package")
def keystone(cloud_lab):
    cloud_lab.cloud.add_keystone()
