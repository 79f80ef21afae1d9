"""Shared by the unit tests."""

from pathlib import Path

import pytest

from dpagent.model.format.canonical import canonical
from dpagent.model.format.problems import ModelError
from dpagent.model.format.reader import read_whole

ROOT = Path(__file__).parents[2]

SMALL = """\
version: 1
hosts:
  h1: {tunnel_ip: 192.0.2.1}
networks:
  n1:
    segments:
      s1: {network_type: vlan, physical_network: p1, segmentation_id: 100}
    subnets:
      v4:
        cidr: 198.51.100.0/24
        gateway_ip: 198.51.100.1
        dhcp_servers: {h1: 198.51.100.2}
security_groups:
  web:
    rules:
      - {direction: ingress, protocol: tcp, port_range_min: 22}
ports:
  a:
    network: n1
    host: h1
    mac_address: 52:54:00:12:34:56
    fixed_ips: [198.51.100.11]
    security_groups: [web]
    admin_state_up: false
"""


def no_extensions(name):
    raise LookupError("is not installed")


def read_model(files):
    return read_whole(files, no_extensions).reading


def read(content):
    return read_model([("m.yaml", content.encode() if isinstance(content, str) else content)]).model


def meaning(content):
    return canonical(read(content))


def problems(content):
    with pytest.raises(ModelError) as refusal:
        read(content)
    return refusal.value.problems


def edited(old, new):
    assert old in SMALL
    return SMALL.replace(old, new)
