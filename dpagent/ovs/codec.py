"""os-ken's OpenFlow 1.4, without the rest of os-ken.

Importing it the usual way also loads four other versions and a parser for every network protocol, which
is a tenth of a start and of the agent's memory. So we take a private copy, with those left out.
"""

import importlib
import importlib.util
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

_NEEDED = "ofproto_v1_4", "ofproto_v1_4_parser", "ofproto_common", "nicira_ext", "ether"
# The tuple that opened a connection, which OVS has and os-ken doesn't list: name, number and type.
_CONNECTION_FIELDS = (
    ("ct_nw_proto", 119, "Int1"),
    ("ct_ipv4_src", 120, "IPv4Addr"),
    ("ct_ipv4_dst", 121, "IPv4Addr"),
    ("ct_ipv6_src", 122, "IPv6Addr"),
    ("ct_ipv6_dst", 123, "IPv6Addr"),
    ("ct_tp_src", 124, "Int2"),
    ("ct_tp_dst", 125, "Int2"),
)


def _import() -> list[Any]:
    modules: list[Any] = [importlib.import_module(f"os_ken.ofproto.{name}") for name in _NEEDED]
    fields, types = map(importlib.import_module, ("os_ken.ofproto.oxm_fields", "os_ken.lib.type_desc"))
    modules[0].oxm_types += [
        fields.NiciraExtended1(name, number, getattr(types, kind))
        for name, number, kind in _CONNECTION_FIELDS
    ]
    fields.generate(modules[0].__name__)
    return modules


def _import_privately() -> list[Any] | None:
    """None if os-ken is loaded already, or no longer lets its parts be left out."""
    if "os_ken" in sys.modules:
        return None
    # These packages' own code is what imports everything.
    for spec in filter(None, map(importlib.util.find_spec, ("os_ken.ofproto", "os_ken.lib.packet"))):
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.modules["os_ken.lib.packet.packet"] = ModuleType("unused")
    try:
        return _import()
    except (ImportError, AttributeError):
        return None
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "os_ken"]:
            del sys.modules[name]


ofp, parser, ofproto_common, nicira_ext, ether = _import_privately() or _import()
# What os-ken's messages take in place of a connection.
PROTOCOL = SimpleNamespace(ofproto=ofp, ofproto_parser=parser)
