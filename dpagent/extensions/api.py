"""The public API for extensions. See docs/extension-api.md."""

from dpagent.extensions.base import L2Extension, L3Extension
from dpagent.extensions.flows import (
    CONTINUE,
    DECREMENT_TTL,
    NORMAL,
    POP_VLAN,
    REPLY,
    TO_EXTENSION,
    Action,
    Copy,
    Flow,
    FlowError,
    Forward,
    Goto,
    Group,
    Move,
    Output,
    OwnPort,
    Pick,
    PushVlan,
    Redirect,
    Register,
    Resume,
    SetField,
    Table,
    Track,
    Zone,
)
from dpagent.extensions.l2_api import Bridge, L2AgentApi, Packet
from dpagent.extensions.l3_api import L3AgentApi, RouterEvent
from dpagent.extensions.neutron import Neutron, NeutronError
from dpagent.extensions.runner import Timer
from dpagent.extensions.view import Port, Segment, View
from dpagent.l3.rules import Chain, Connections, Dnat, Jump, Rule, RuleError, Snat, Stage, State, Verdict
from dpagent.model.format.section import Section
from dpagent.model.locality import Location
from dpagent.model.resources import FloatingIp
from dpagent.model.routers import RouterInfo, RouterPort
from dpagent.ovs.flow import Meter
from dpagent.ovs.pipeline.hooks import Hook

__all__ = [
    "CONTINUE",
    "DECREMENT_TTL",
    "NORMAL",
    "POP_VLAN",
    "REPLY",
    "TO_EXTENSION",
    "Action",
    "Bridge",
    "Chain",
    "Connections",
    "Copy",
    "Dnat",
    "FloatingIp",
    "Flow",
    "FlowError",
    "Forward",
    "Goto",
    "Group",
    "Hook",
    "Jump",
    "L2AgentApi",
    "L2Extension",
    "L3AgentApi",
    "L3Extension",
    "Location",
    "Meter",
    "Move",
    "Neutron",
    "NeutronError",
    "Output",
    "OwnPort",
    "Packet",
    "Pick",
    "Port",
    "PushVlan",
    "Redirect",
    "Register",
    "Resume",
    "RouterEvent",
    "RouterInfo",
    "RouterPort",
    "Rule",
    "RuleError",
    "Section",
    "Segment",
    "SetField",
    "Snat",
    "Stage",
    "State",
    "Table",
    "Timer",
    "Track",
    "Verdict",
    "View",
    "Zone",
]
