"""Neutron's own lists of options and fields, so that a new one can't pass unnoticed."""

import json
import subprocess

from dpagent.agent.config.neutron_options import ENTRIES, treatment
from dpagent.common.options import OPTIONS
from dpagent.lab.cloud import neutron_venv
from tests import option_pages

LIST_OPTIONS = """
import importlib.metadata, json
wanted = ["ml2.ovs.agent", "base.agent", "az.agent", "agent", "dhcp.agent", "l3.agent", "metadata.agent"]
found = []
for name in [*(f"neutron.{each}" for each in wanted), "oslo.log", "oslo.cache"]:
    [entry] = importlib.metadata.entry_points(group="oslo.config.opts", name=name)
    for group, options in entry.load()():
        section = getattr(group, "name", group) or "DEFAULT"
        found += [[section if section == "DEFAULT" else section.lower(), each.dest] for each in options]
print(json.dumps(found))
"""
LIST_FIELDS = """
import json
from neutron.objects import address_group, network, ports, securitygroup, subnet
kinds = (ports.Port, network.Network, subnet.Subnet, securitygroup.SecurityGroup,
         securitygroup.SecurityGroupRule, address_group.AddressGroup)
print(json.dumps({kind.obj_name(): list(kind.fields) for kind in kinds}))
"""
ONLY_IN_NEUTRON_28 = {("DEFAULT", "api_workers"), ("DEFAULT", "ha_keepalived_state_change_server_threads")}
# The fields that are built, or that sources/neutron/unbuilt.py names, and then those that no agent acts on.
FIELDS = {
    "Port": "admin_state_up allowed_address_pairs binding_levels bindings device_id device_owner "
    "dhcp_options distributed_bindings dns fixed_ips hints mac_address network_id pvlan_community pvlan_type "
    "qos_network_policy_id qos_policy_id security security_group_ids status "
    "data_plane_status device_profile hardware_offload_type numa_affinity_policy trusted",
    "Network": "admin_state_up dns_domain mtu pvlan qinq qos_policy_id segments vlan_transparent "
    "availability_zone_hints security status",
    "Subnet": "cidr dns_nameservers enable_dhcp gateway_ip host_routes ip_version ipv6_address_mode "
    "ipv6_ra_mode network_id segment_id subnetpool_id "
    "allocation_pools dns_publish_fixed_ip external service_types",
    "SecurityGroup": "rules stateful is_default",
    "SecurityGroupRule": "direction ethertype port_range_max port_range_min protocol remote_address_group_id "
    "remote_group_id remote_ip_prefix security_group_id belongs_to_default_sg normalized_cidr",
    "AddressGroup": "addresses",
}
BOOKKEEPING = "created_at description id name project_id revision_number shared updated_at"


def ask_neutron(script):
    command = [neutron_venv() / "bin/python", "-W", "ignore", "-c", script]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def test_every_option_of_the_four_agents_is_on_our_page_once():
    theirs = set(map(tuple, ask_neutron(LIST_OPTIONS))) | ONLY_IN_NEUTRON_28
    ours = {(section, option.dest) for section, options in OPTIONS.items() for option in options}
    assert len(theirs) > 150
    assert sorted(key for key in theirs if (key in ours) == bool(treatment(*key))) == []
    in_effect = option_pages.neutron_page().partition("## Refused")[0]
    assert sorted(name for _, name in theirs & ours if f"`{name}`" not in in_effect) == []
    names = [(entry.section, name) for entry in ENTRIES for name in entry.names.split()]
    assert len(names) == len(set(names))


def test_every_field_of_the_objects_that_we_pull_has_been_considered():
    fields = ask_neutron(LIST_FIELDS)
    new = {kind: set(names) - {*FIELDS[kind].split(), *BOOKKEEPING.split()} for kind, names in fields.items()}
    assert new == {kind: set() for kind in FIELDS}
