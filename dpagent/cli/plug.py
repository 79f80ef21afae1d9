"""`dpagent plug`."""

import argparse
from typing import Any
from xml.etree import ElementTree

from oslo_config import cfg

from dpagent.agent.config.files import Configuration
from dpagent.agent.config.settings import read_switch_settings
from dpagent.agent.plugs import Facts, plugs_of
from dpagent.cli.asking import ask, print_json
from dpagent.common.errors import Failure
from dpagent.model.share import PortState
from dpagent.ovs.settings import SwitchSettings


def switch_settings(arguments: argparse.Namespace) -> SwitchSettings:
    config = Configuration(cfg.ConfigOpts(), arguments.config)
    switch = read_switch_settings(config)
    config.raise_if_wrong()
    return switch


def main(arguments: argparse.Namespace) -> int:
    switch = switch_settings(arguments)
    report, text = _describe(arguments, switch) if arguments.libvirt else _plug(arguments, switch)
    if arguments.json:
        print_json(report)
    else:
        print(text)
    return 0


def _guests_port(arguments: argparse.Namespace) -> Facts:
    port = ask(arguments, port=arguments.port)
    if port["id"] is None:
        raise Failure(port["reason"])
    if "mtu" not in port:
        raise _refusal(port)
    if port["device_owner"]:
        raise Failure(f"port {port['id']} is a router's or a DHCP server's, and the agent plugs those itself")
    if "parent" in port:
        raise Failure(
            f"port {port['id']} is a subport; plug its parent {port['parent']}, "
            f"and use VLAN {port['segmentation_id']} in that guest"
        )
    return port


def _refusal(port: Facts) -> Failure:
    return Failure(f"port {port['id']} can't pass traffic ({port['state']}): {port['reason']}")


def _plug(arguments: argparse.Namespace, switch: SwitchSettings) -> tuple[dict[str, Any], str]:
    def await_traffic(interface: str) -> None:
        outcome = ask(arguments, port=port["id"], interface=interface)
        if outcome["state"] != PortState.ACTIVE:
            raise _refusal(outcome)
        if outcome["interface"] != interface:
            raise Failure(f"port {port['id']} has been plugged as {outcome['interface']} meanwhile")

    with plugs_of(switch) as plugs:
        port = _guests_port(arguments)
        if port["state"] not in (PortState.WAITING, PortState.ACTIVE):
            raise _refusal(port)
        if arguments.netns is None:
            plugs.plug_device(port, arguments.interface, await_traffic)
            interface, inner = arguments.interface, None
            words = f"on {interface}, for a guest with the MAC {port['mac_address']}"
        else:
            interface, inner = plugs.plug_namespace(port, arguments.netns, await_traffic)
            words = f"as {inner} in {arguments.netns}, with {', '.join(port['addresses']) or 'no address'}"
    report = {"id": port["id"], "interface": interface, "guest_interface": inner}
    report |= {key: port[key] for key in ("mac_address", "mtu", "addresses")}
    return report, f"port {port['id']} is active {words}"


def _describe(arguments: argparse.Namespace, switch: SwitchSettings) -> tuple[dict[str, Any], str]:
    port, child = _guests_port(arguments), ElementTree.SubElement
    interface = ElementTree.Element("interface", type="bridge")
    child(interface, "mac", address=port["mac_address"])
    child(interface, "source", bridge=switch.integration_bridge)
    child(
        child(interface, "virtualport", type="openvswitch"), "parameters", interfaceid=port["interface_uuid"]
    )
    child(interface, "model", type="virtio")
    child(interface, "mtu", size=str(port["mtu"]))
    if switch.datapath_type == "netdev":
        # The userspace datapath would deliver an offloaded checksum unfilled.
        offloads = dict.fromkeys(("csum", "gso", "tso4", "tso6", "ecn", "ufo"), "off")
        child(child(interface, "driver"), "host", offloads)
    ElementTree.indent(interface)
    text = ElementTree.tostring(interface, encoding="unicode")
    return {"id": port["id"], "xml": text}, text
