"""The parts of os-ken that encode OpenFlow 1.4."""

import abc
from types import SimpleNamespace

from os_ken.lib.packet.packet_base import PacketBase
from os_ken.ofproto import ether, nicira_ext, ofproto_common
from os_ken.ofproto import ofproto_v1_4 as ofp
from os_ken.ofproto import ofproto_v1_4_parser as parser

__all__ = ["PROTOCOL", "ether", "nicira_ext", "ofp", "ofproto_common", "parser"]

# What os-ken's messages take in place of a connection.
PROTOCOL = SimpleNamespace(ofproto=ofp, ofproto_parser=parser)

# As it is imported, os-ken asks of each of its classes whether it is a packet, and `abc` keeps 4 MB of noes.
# Registering any class outdates them, and the next question drops them.
abc.ABC.register(type("Outdating", (), {}))
issubclass(object, PacketBase)
