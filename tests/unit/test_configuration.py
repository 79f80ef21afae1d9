import re
from pathlib import Path

import pytest
from oslo_config import cfg

from dpagent.agent.config.files import Configuration
from dpagent.agent.config.sample import sample
from dpagent.agent.config.settings import read_settings
from dpagent.common.errors import BadInput
from dpagent.common.options import OPTIONS
from tests import option_pages
from tests.installers import FILES, FOLDER, INSTALLERS
from tests.unit.models import ROOT

CLEAN = """\
[DEFAULT]
host = compute-1
state_path = /srv/dpagent
model_file = /srv/dpagent/model.yaml
[ovs]
local_ip = 192.0.2.1
bridge_mappings = p1:br-p1,p2:br-p2
[agent]
tunnel_types = vxlan
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.delenv("OVS_RUNDIR", raising=False)

    def load(*contents):
        paths = [tmp_path / f"{number}.conf" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_settings(Configuration(cfg.ConfigOpts(), [("--config-file", path) for path in paths]))

    return load


def test_clean_file(load):
    settings = load(CLEAN)
    assert (settings.host, settings.switch.bridge_mappings) == ("compute-1", {"p1": "br-p1", "p2": "br-p2"})
    assert (settings.switch.ovsdb_connection, settings.switch.datapath_type) == (
        "unix:/run/openvswitch/db.sock",
        "system",
    )


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("[ovs]", "[OVS] # switch").replace("[agent]", "[AGENT]").replace("DEFAULT", "default"),
        CLEAN.replace("\n", "  \n\t").replace(" = ", "="),
        CLEAN.replace("compute-1", '"compute-1" # name').replace("vxlan", "VXLAN, ; one is enough"),
        CLEAN.replace("p1:br-p1,p2:br-p2", "'p1:br-p1', 'p2 : br-p2'"),
        CLEAN.replace("p1:br-p1,p2:br-p2", "\n    p1:br-p1,\n    p2:br-p2"),
        CLEAN.replace("= /srv/dpagent/model", ": $state_path/model"),
        CLEAN + "vxlan_udp_port =\nextensions =\n",
    ],
)
def test_ways_of_saving_change_nothing(load, variant):
    assert load(variant) == load(CLEAN)


def test_neutrons_harmless_options_are_accepted(load):
    neutron = """\
[DEFAULT]
core_plugin = ml2
interface_driver = neutron.agent.linux.interface.OVSInterfaceDriver
dhcp_driver = neutron.agent.linux.dhcp.Dnsmasq
dnsmasq_lease_max = 100
agent_mode = legacy
[database]
connection = mysql+pymysql://neutron:pa$$#word@192.0.2.9/neutron
[oslo_messaging_notifications]
transport_url = rabbit://192.0.2.9/
[agent]
root_helper_daemon = sudo neutron-rootwrap-daemon /etc/neutron/rootwrap.conf
l2_population = True
arp_responder = True
enable_distributed_routing = False
[ovs]
ovsdb_timeout = 10
ovsdb_debug = false
[securitygroup]
firewall_driver = openvswitch
enable_security_group = True
"""
    assert load(neutron, CLEAN) == load(CLEAN)


@pytest.mark.parametrize(
    ("extra", "complaint"),
    [
        ("[agent]\nbaremetal_smartnic = True", "1.conf:2: .*baremetal_smartnic.*smart NICs"),
        ("[securitygroup]\nfirewall_driver = iptables", "firewall_driver: 'iptables' is not supported"),
        ("[ovs]\nresource_provider_bandwidths = br-p9:1:1", "'br-p9' is neither a bridge"),
        ("[ovs]\nresource_provider_bandwidths = br-p1:1", "of the form name:egress:ingress"),
        ("[ovs]\nresource_provider_inventory_defaults = ratio:1", "names none of allocation_ratio"),
        ("[DEFAULT]\nmin_rtr_adv_interval = 90", "min_rtr_adv_interval: may be at most"),
        ("[ovs]\nbridge_mapping = p1:br-p1", "did you mean 'bridge_mappings'"),
        ("[agent]\nlocal_ip = 192.0.2.1", r"belongs in \[ovs\]"),
        ("[ovss]\nlocal_ip = 192.0.2.1", r"did you mean \[ovs\]"),
        ("[ovs]\nbridge_mappings = br-p1", "1.conf:2: .*'br-p1' is not a mapping"),
        ("[ovs]\nbridge_mappings = p1:br-a,p1:br-b", "'p1' is mapped twice"),
        ("[ovs]\nbridge_mappings = p1:br-a,p2:br-a", "'br-a' is already in use"),
        ("[ovs]\nbridge_mappings = p1:br-int", "'br-int' is already in use"),
        ("[ovs]\nlocal_ip =", "local_ip: is not set"),
        ("[ovs]\nlocal_ip = 192.0.2.300", "'192.0.2.300' is not an IP address"),
        ("[ovs]\ndatapath_type = dpdk", "'dpdk' is not one of"),
        ("[agent]\ntunnel_types = stt", "'stt' is not one of"),
        ("[agent]\nvxlan_udp_port = many", "1.conf:2: .*'many'"),
        ("[agent]\nextensions = fwaas_v2_log", "'fwaas_v2_log' is not installed"),
        ("[DEFAULT]\nservices = dhcp", "lacks l2"),
        ("[DEFAULT]\nmodel_file = $nowhere/m", r"\$nowhere is not an option"),
        ("[DEFAULT]\ndnsmasq_dns_servers = --conf-file=/x", "'--conf-file=/x'"),
        ("[securitygroup]\npermitted_ethertypes = 0x0800", "get round the firewall"),
        ("host = x", "1.conf:1: .*above every section"),
        ("[ovs\n", "1.conf:1: .*neither"),
    ],
)
def test_fault_is_refused_by_name(load, extra, complaint):
    with pytest.raises(BadInput, match=complaint):
        load(CLEAN, extra)


def test_extensions_are_the_union_of_all_files(load):
    with pytest.raises(BadInput, match=r"(?s)'one'.*'two'"):
        load(CLEAN + "extensions = one", "[agent]\nextensions = two")


def test_folder_is_read_in_order_after_earlier_files(tmp_path):
    (tmp_path / "first.ini").write_text(CLEAN)
    for name in ("b.conf", "a.conf", "c.conf.bak"):
        (tmp_path / name).write_text(f"[DEFAULT]\nhost = {name}\n")
    paths = [("--config-file", tmp_path / "first.ini"), ("--config-dir", tmp_path)]
    assert read_settings(Configuration(cfg.ConfigOpts(), paths)).host == "b.conf"


def test_management_sockets_are_beside_the_databases(load, monkeypatch):
    assert load(CLEAN, "[ovs]\novsdb_connection = unix:/x/db.sock").switch.rundir == Path("/x")
    monkeypatch.setenv("OVS_RUNDIR", "/y")
    assert load(CLEAN).switch.ovsdb_connection == "unix:/y/db.sock"
    assert load(CLEAN, "[ovs]\novsdb_connection = tcp:127.0.0.1:6640").switch.rundir == Path("/y")


def test_sample_loads_and_what_is_generated_is_current(load):
    assert load(sample()).model_file == Path("/etc/dpagent/model.yaml")
    assert load(re.sub(r"(?m)^#(?=\w)", "", sample())) == load(sample())
    for name, text in (
        ("etc/dpagent.conf", sample()),
        ("docs/options.md", option_pages.page()),
        ("docs/neutron-options.md", option_pages.neutron_page()),
    ):
        assert (ROOT / name).read_text() == text, "run tools/generate"
    assert all(option.help for options in OPTIONS.values() for option in options)


@pytest.mark.parametrize("installer", INSTALLERS)
def test_an_installers_files_load_unchanged(load, installer):
    settings = load(*((FOLDER / installer / name).read_text() for name in FILES))
    assert (str(settings.switch.local_ip), settings.switch.bridge_mappings) == ("192.0.2.1", {"p1": "br-p1"})
    assert settings.neutron.asks_for_hybrid_plugs == (installer != "install-guide")
    assert settings.enforces_groups
    assert not settings.warnings


def test_neutrons_rootwrap_never_starts_our_helper():
    paths = [("--config-file", FOLDER / "puppet-neutron" / name) for name in FILES]
    assert "dpagent-rootwrap" in Configuration(cfg.ConfigOpts(), paths).raw("agent", "root_helper")


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("firewall_driver = noop", "firewall_driver is noop"),
        ("firewall_driver = neutron.agent.firewall.NoopFirewallDriver", "firewall_driver is noop"),
        ("enable_security_group = False", "enable_security_group is false"),
    ],
)
def test_a_firewall_that_is_switched_off_is_warned_of(load, setting, cause):
    settings = load(CLEAN, f"[securitygroup]\n{setting}")
    [warning] = settings.warnings
    assert (settings.enforces_groups, cause in warning) == (False, True)


@pytest.mark.parametrize("name", ["sfc", "bgpvpn"])
def test_an_extension_that_neutron_does_not_drive_is_warned_of(load, name):
    [warning] = load(f"[DEFAULT]\ntransport_url = rabbit://192.0.2.9/\n[agent]\nextensions = {name}").warnings
    assert f"networking-{name}" in warning
    assert load(CLEAN, f"[agent]\nextensions = {name}").warnings == ()


@pytest.mark.parametrize(
    ("connection", "listener"),
    [
        ("", ("127.0.0.1", 6640)),
        ("tcp:127.0.0.1:6641", ("127.0.0.1", 6641)),
        ("tcp:[::1]:6640", ("::1", 6640)),
        ("tcp:192.0.2.1:6640", None),
        ("unix:/x/db.sock", None),
    ],
)
def test_ovsdb_is_made_to_listen_only_on_loopback(load, connection, listener):
    text = f"[DEFAULT]\ntransport_url = rabbit://192.0.2.9/\n[ovs]\novsdb_connection = {connection}"
    assert load(text).switch.ovsdb_listener == listener
    assert load(CLEAN).switch.ovsdb_listener is None


NUMBERS = [
    (section, option)
    for section, options in OPTIONS.items()
    for option in options
    if isinstance(option.type, cfg.types.Number)
]


@pytest.mark.parametrize(("section", "option"), NUMBERS, ids=[option.name for _, option in NUMBERS])
def test_a_number_beyond_an_edge_is_refused_by_name(load, section, option):
    for value in (option.type.min - 1, option.type.max + 1, "nan", "inf"):
        with pytest.raises(BadInput, match=option.name):
            load(CLEAN, f"[{section}]\n{option.name} = {value}\n")


def test_what_placement_may_promise_is_put_as_neutron_takes_it(load):
    promises = """[ovs]
resource_provider_bandwidths = br-p1:1000:, rp_tunnelled
resource_provider_packet_processing_without_direction = :50
resource_provider_default_hypervisor = hv
resource_provider_hypervisors = br-p2:other
resource_provider_inventory_defaults = allocation_ratio:1.5,reserved:10
"""
    assert "not in effect" in load(CLEAN, promises).warnings[0]
    resources = load(CLEAN, promises, "[DEFAULT]\ntransport_url = rabbit://192.0.2.9").neutron.resources
    assert {name.removeprefix("resource_provider_"): value for name, value in resources.items()} == {
        "bandwidths": {
            "br-p1": {"egress": 1000, "ingress": None},
            "rp_tunnelled": {"egress": None, "ingress": None},
        },
        "packet_processing_with_direction": {},
        "packet_processing_without_direction": {"compute-1": {"any": 50}},
        "inventory_defaults": {"allocation_ratio": 1.5, "reserved": 10},
        "packet_processing_inventory_defaults": {
            "allocation_ratio": 1.0,
            "min_unit": 1,
            "step_size": 1,
            "reserved": 0,
        },
        "hypervisors": {"br-p1": "hv", "br-p2": "other", "rp_tunnelled": "hv"},
    }
