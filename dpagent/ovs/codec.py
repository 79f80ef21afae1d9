"""The parts of os-ken that encode OpenFlow 1.4."""

from types import SimpleNamespace

from os_ken.ofproto import ether, nicira_ext, ofproto_common
from os_ken.ofproto import ofproto_v1_4 as ofp
from os_ken.ofproto import ofproto_v1_4_parser as parser

__all__ = ["PROTOCOL", "ether", "nicira_ext", "ofp", "ofproto_common", "parser"]

# What os-ken's messages take in place of a connection.
PROTOCOL = SimpleNamespace(ofproto=ofp, ofproto_parser=parser)
