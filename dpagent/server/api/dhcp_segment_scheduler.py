"""/agents/{id}/dhcp-segments and /segments/{id}/dhcp-agents."""

from typing import Any

from neutron import policy
from neutron.api.extensions import ResourceExtension
from neutron.api.v2.resource import Resource
from neutron_lib import exceptions, rpc
from neutron_lib.api.extensions import ExtensionDescriptor
from neutron_lib.api.faults import FAULT_MAP
from neutron_lib.context import Context

from dpagent.server.dhcp import routes
from dpagent.server.hosts import Record


def _authorized(request: Any, action: str) -> Context:
    policy.enforce(request.context, action, {})
    return request.context


def _notify(context: Context, verb: str, agent_id: str, segment_id: str) -> None:
    payload = {"agent": {"id": agent_id, "segment_id": segment_id}}
    rpc.get_notifier("network").info(context, f"dhcp_agent.segment.{verb}", payload)


class _SegmentsOfAgent:
    def index(self, request: Any, agent_id: str, **ignored: object) -> Record:
        return {"segments": routes.list_segments(_authorized(request, "get_dhcp-segments"), agent_id)}

    def create(self, request: Any, agent_id: str, body: object = None) -> None:
        context = _authorized(request, "create_dhcp-segment")
        match body:
            case {"segment_id": str(segment_id), **others} if not others:
                routes.add_segment(context, agent_id, segment_id)
                _notify(context, "add", agent_id, segment_id)
            case _:
                raise exceptions.BadRequest(
                    resource="dhcp-segment", msg='the body must be {"segment_id": "<id>"}'
                )

    def delete(self, request: Any, agent_id: str, id: str, **ignored: object) -> None:
        context = _authorized(request, "delete_dhcp-segment")
        routes.remove_segment(context, agent_id, id)
        _notify(context, "remove", agent_id, id)


class _AgentsOfSegment:
    def index(self, request: Any, segment_id: str, **ignored: object) -> Record:
        return {"agents": routes.list_agents(_authorized(request, "get_segment_dhcp-agents"), segment_id)}


class Dhcp_segment_scheduler(ExtensionDescriptor):
    def get_name(self) -> str:
        return "DHCP segment scheduler"

    def get_alias(self) -> str:
        return "dhcp-segment-scheduler"

    def get_description(self) -> str:
        return "Schedule the segments of routed networks among DHCP agents"

    def get_updated(self) -> str:
        return "2026-12-25T00:00:00-00:00"

    def get_required_extensions(self) -> list[str]:
        return ["dhcp_agent_scheduler", "segment"]

    def get_resources(self) -> list[ResourceExtension]:
        return [
            ResourceExtension(
                collection,
                Resource(controller, FAULT_MAP),
                {"member_name": parent, "collection_name": f"{parent}s"},
            )
            for parent, collection, controller in (
                ("agent", "dhcp-segments", _SegmentsOfAgent()),
                ("segment", "dhcp-agents", _AgentsOfSegment()),
            )
        ]
