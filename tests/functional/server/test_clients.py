"""What comes with the server plugin: the tempest plugin, the commands, the migration and devstack."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from dpagent.lab import cloud
from dpagent.lab.daemon import write_ini
from dpagent.lab.plugin_cloud import KEYSTONE_PORT, PASSWORD
from tests.devstack.stack import STACK, Stack
from tests.functional.server.base import PluginScenario

TEMPEST_TESTS = Path(__file__).parents[3] / "tempest_plugin/dpagent_tempest/tests"
STOCK_SCHEDULER = "neutron.scheduler.dhcp_agent_scheduler.WeightScheduler"

COMPARE_TABLES = """
import sys
import sqlalchemy
from alembic import autogenerate, migration
from neutron.db.migration.models import head
from dpagent.server import tables

def is_ours(item, name, kind, *others):
    return kind != "table" or name.startswith("dpagent_")

with sqlalchemy.create_engine(sys.argv[1]).connect() as connection:
    context = migration.MigrationContext.configure(connection, opts={"include_object": is_ours})
    print(autogenerate.compare_metadata(context, tables.EdgeSite.metadata))
"""


class TestClients(PluginScenario):
    @pytest.mark.usefixtures("keystone")
    def test_tempest_plugin_passes(self, tmp_path):
        self.add_host(physnets=["edge1"])
        write_ini(
            tmp_path / "tempest.conf",
            {
                "DEFAULT": {"log_dir": tmp_path},
                "oslo_concurrency": {"lock_path": tmp_path},
                "auth": {
                    "admin_username": "admin",
                    "admin_password": PASSWORD,
                    "admin_project_name": "admin",
                    "admin_domain_name": "Default",
                },
                "identity": {"uri_v3": f"http://127.0.0.1:{KEYSTONE_PORT}/v3", "region": "lab"},
                "service_available": {"neutron": True, "nova": False, "glance": False, "cinder": False},
                "dpagent": {"physnet": "edge1", "unreached_physnet": "edge2"},
            },
        )
        command = (
            "tempest",
            "run",
            "--config-file",
            "tempest.conf",
            "--serial",
            "--regex",
            "^dpagent_tempest",
        )
        tempest = self.cloud.spawn("env", "--chdir", tmp_path, *command)
        output = tempest.communicate()[0]
        written = sum(path.read_text().count("def test_") for path in TEMPEST_TESTS.glob("*.py"))
        assert (tempest.returncode, re.findall(r"- Passed: (\d+)", output)) == (0, [str(written)]), output

    def openstack(self, line):
        endpoint = f"--os-endpoint=http://127.0.0.1:{cloud.API_PORT}"
        return self.cloud.attempt("openstack", "--os-auth-type=none", endpoint, *shlex.split(line))

    def shown(self, line):
        result = self.openstack(line)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout or "null")

    def test_openstack_commands(self):
        self.simulate(a=["edge1"])
        site = self.shown(
            "edge site create 'a&b /c' --physical-network edge1 --availability-zone nova -f json"
        )
        assert (site["name"], site["availability_zone"], site["hosts"]) == ("a&b /c", "nova", ["a"])
        self.shown("edge site set 'a&b /c' --name shop --no-availability-zone")
        assert self.shown("edge site show shop -f json") == site | {"name": "shop", "availability_zone": None}
        assert [(row["ID"], row["Hosts"]) for row in self.shown("edge site list -f json")] == [
            (site["id"], ["a"])
        ]
        network = self.shown(
            f"network create till --extra-property name=edge_site_id,value={site['id']} -f json"
        )
        self.cloud.create("network")
        assert [row["ID"] for row in self.shown("edge site network list shop -f json")] == [network["id"]]

        segment = self.cloud.create("subnet", network_id=network["id"], cidr="2001:db8::/64", ip_version=6)[
            "segment_id"
        ]
        self.shown(f"network agent remove segment a {segment}")
        assert self.hosts_of(segment) == []
        self.shown(f"network agent add segment {self.agent_id('a')} {segment}")
        assert [row["ID"] for row in self.shown("network agent segment list a -f json")] == [segment]
        assert [row["Host"] for row in self.shown(f"network segment agent list {segment} -f json")] == ["a"]

        for line, reason in (
            ("edge site delete shop", "still has networks"),
            ("edge site delete ''", "No edge site"),
        ):
            result = self.openstack(line)
            assert (result.returncode, reason in result.stderr) == (1, True), result.stderr
        self.neutron.delete_network(network["id"])
        self.shown("edge site delete shop")
        assert self.cloud.api("GET", "/edge-sites")["edge_sites"] == []

    def test_migration_makes_the_tables_that_the_plugin_declares(self):
        url = f"mysql+pymysql://root@localhost/neutron?unix_socket={self.cloud.folder}/db.sock"
        assert self.cloud.run("python", "-c", COMPARE_TABLES, url).strip() == "[]"
        config = self.cloud.folder / "neutron.conf"
        self.cloud.run(
            "neutron-db-manage", "--config-file", config, "--subproject", "dpagent", "check_migration"
        )

    @pytest.mark.parametrize(
        ("option", "value", "remedy"),
        [
            ("service_plugins", "segments", "add 'dpagent' to service_plugins"),
            ("service_plugins", "dpagent", "needs 'segments' in service_plugins"),
            ("network_scheduler_driver", STOCK_SCHEDULER, "= dpagent.server.scheduler.SegmentScheduler"),
        ],
    )
    def test_server_refuses_half_a_configuration(self, tmp_path, option, value, remedy):
        write_ini(tmp_path / "half.conf", {"DEFAULT": {option: value}})
        files = ("--config-file", self.cloud.folder / "neutron.conf", "--config-file", tmp_path / "half.conf")
        result = self.cloud.attempt("neutron-rpc-server", *files)
        assert result.returncode
        assert remedy in result.stdout + result.stderr

    def test_agent_runs_as_devstack_configures_and_starts_it(self):
        host = self.add_host(tunnels=True, physnets=["p1"], start=False)
        stack = Stack(
            host.folder,
            PREFIX=str(Path(sys.executable).parent),
            TRANSPORT_URL=cloud.TRANSPORT_URL,
            TUNNEL_ENDPOINT_IP=str(host.agent.options["ovs"]["local_ip"]),
            OVS_DATAPATH_TYPE="netdev",
            OVS_BRIDGE_MAPPINGS="p1:br-p1",
            DPAGENT_STATE_PATH=str(host.state_path),
        )
        calls = [call.split() for call in stack.run(*STACK, "unstack") if str(stack.agent_file) in call]
        start, wait, clean_up = calls[0][2:-2], calls[1][1:], calls[2][1:]
        # As a post-config section of local.conf would.
        for_the_lab = {"dnsmasq_local_resolv": False, "metadata_address": cloud.METADATA_ADDRESS}
        options = stack.options("etc/dpagent.conf")
        options["DEFAULT"] |= for_the_lab | {"host": host.name}
        options["agent"]["report_interval"] = 2
        write_ini(stack.agent_file, options)
        host.switch.add_bridge("br-int")
        with host.agent.log_file.open("w") as log:
            host.agent.process = host.spawn(*start, output=log)
        host.run(*wait)
        self.cloud.await_agents(host.name, 3)

        network = self.neutron.create_network()
        self.add_subnets(network, [None])
        assert self.server_of(self.add_server("guest", network, host)) == host.name
        host.agent.stop()
        host.run(*clean_up)
        assert (host.namespaces(), host.dnsmasq_pids()) == ([], {})
