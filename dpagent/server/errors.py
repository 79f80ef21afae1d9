"""What the API answers with. The base class decides the status."""

from neutron_lib import exceptions


class SegmentNotReachedByDhcpAgent(exceptions.Conflict):
    message = "The host of DHCP agent %(agent_id)s does not reach segment %(segment_id)s."


class NetworkNotReachedByDhcpAgent(exceptions.Conflict):
    message = "The host of DHCP agent %(agent_id)s reaches no segment of network %(network_id)s."


class SegmentHostedByDhcpAgent(exceptions.Conflict):
    message = "DHCP agent %(agent_id)s hosts segment %(segment_id)s already."


class SegmentNotHostedByDhcpAgent(exceptions.Conflict):
    message = "DHCP agent %(agent_id)s does not host segment %(segment_id)s."


class EdgeSiteNotFound(exceptions.NotFound):
    message = "Edge site %(id)s could not be found."


class EdgeSiteInUse(exceptions.InUse):
    message = "Edge site %(id)s still has networks; delete them first."


class PhysicalNetworkHasEdgeSite(exceptions.Conflict):
    message = "Physical network %(physical_network)s belongs to edge site %(id)s already."


class EdgeNetworkHasOneSegment(exceptions.Conflict):
    message = "Network %(network_id)s belongs to an edge site, and keeps the one segment that it has."
