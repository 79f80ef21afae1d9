"""The `openstack` commands. They need python-openstackclient, and nothing of Neutron."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

from openstack.exceptions import raise_from_response
from osc_lib.cli.format_columns import ListColumn
from osc_lib.command import command
from osc_lib.exceptions import CommandError

# python-openstackclient reads these from a plugin's module.
API_NAME = "dpagent"
API_VERSION_OPTION = "os_dpagent_api_version"
DEFAULT_API_VERSION = "1"

_Record = dict[str, Any]
_Table = tuple[Iterable[str], Iterable[Any]]

_SITE_OPTIONS = ("name", "description", "availability_zone")


def make_client(manager: Any) -> Any:
    return manager.network


def build_option_parser(parser: ArgumentParser) -> ArgumentParser:
    return parser


def _table(records: list[_Record], **titles: str) -> _Table:
    return list(titles.values()), [[_cell(record.get(key)) for key in titles] for record in records]


def _cell(value: object) -> object:
    return ListColumn(value) if isinstance(value, list) else value


class _Command(command.Command):
    # Each positional argument, with its help.
    positionals: tuple[tuple[str, str], ...] = ()

    def get_parser(self, prog_name: str) -> ArgumentParser:
        parser: ArgumentParser = super().get_parser(prog_name)
        for name, text in self.positionals:
            parser.add_argument(name, metavar=f"<{name}>", help=text)
        return parser

    def request(self, method: str, *path: str, body: object = None, **filters: str) -> Any:
        url = "".join(f"/{quote(part, safe='')}" for part in path)
        response = self.app.client_manager.network.request(url, method, json=body, params=filters)
        raise_from_response(response)
        return response.json() if response.content else None

    def collection(self, name: str, /, **filters: str) -> list[_Record]:
        records: list[_Record] = []
        key = name.replace("-", "_")
        while True:
            page = self.request("GET", name, **filters)
            records += page[key]
            if not page[key] or all(link["rel"] != "next" for link in page.get(f"{key}_links", ())):
                return records
            filters["marker"] = records[-1]["id"]

    def find(self, collection: str, what: str, text: str, **filters: str) -> _Record:
        """By id, or else by name or host. An empty filter would match everything."""
        for key in ("id", "host" if collection == "agents" else "name") if text else ():
            found = self.collection(collection, **filters, **{key: text})
            if len(found) > 1:
                raise CommandError(f"More than one {what} is named {text!r}; give its ID")
            if found:
                return found[0]
        raise CommandError(f"No {what} found for {text!r}")

    def agent_id(self, arguments: Namespace) -> str:
        return str(self.find("agents", "DHCP agent", arguments.agent, agent_type="DHCP agent")["id"])

    def segment_id(self, arguments: Namespace) -> str:
        return str(self.find("segments", "segment", arguments.segment)["id"])

    def site(self, arguments: Namespace) -> _Record:
        return self.find("edge-sites", "edge site", arguments.site)


_AGENT = ("agent", "DHCP agent (ID or host)")
_SEGMENT = ("segment", "Network segment (name or ID)")
_SITE = ("site", "Edge site (name or ID)")


class AddSegment(_Command):
    """Add a network segment to a DHCP agent"""

    positionals = (_AGENT, _SEGMENT)

    def take_action(self, arguments: Namespace) -> None:
        body = {"segment_id": self.segment_id(arguments)}
        self.request("POST", "agents", self.agent_id(arguments), "dhcp-segments", body=body)


class RemoveSegment(_Command):
    """Remove a network segment from a DHCP agent, until it is added again"""

    positionals = (_AGENT, _SEGMENT)

    def take_action(self, arguments: Namespace) -> None:
        self.request(
            "DELETE", "agents", self.agent_id(arguments), "dhcp-segments", self.segment_id(arguments)
        )


class ListSegments(_Command, command.Lister):
    """List the network segments that a DHCP agent serves"""

    positionals = (_AGENT,)

    def take_action(self, arguments: Namespace) -> _Table:
        segments = self.request("GET", "agents", self.agent_id(arguments), "dhcp-segments")["segments"]
        return _table(
            segments,
            id="ID",
            name="Name",
            network_id="Network",
            network_type="Network Type",
            physical_network="Physical Network",
            segmentation_id="Segment",
        )


class ListAgents(_Command, command.Lister):
    """List the DHCP agents that serve a network segment"""

    positionals = (_SEGMENT,)

    def take_action(self, arguments: Namespace) -> _Table:
        agents = self.request("GET", "segments", self.segment_id(arguments), "dhcp-agents")["agents"]
        return _table(
            agents,
            id="ID",
            host="Host",
            availability_zone="Availability Zone",
            alive="Alive",
            binary="Binary",
        )


def _shown(site: _Record) -> _Table:
    keys = sorted(site)
    return keys, [_cell(site[key]) for key in keys]


def _given(arguments: Namespace) -> _Record:
    return {key: value for key in _SITE_OPTIONS if (value := getattr(arguments, key)) is not None}


class CreateSite(_Command, command.ShowOne):
    """Create an edge site"""

    positionals = (("name", "Name of the site"),)

    def get_parser(self, prog_name: str) -> ArgumentParser:
        parser = super().get_parser(prog_name)
        parser.add_argument("--physical-network", required=True, help="The physnet that only its hosts have")
        parser.add_argument("--availability-zone", help="The zone that its networks are hinted to")
        parser.add_argument("--description", help="Description of the site")
        return parser

    def take_action(self, arguments: Namespace) -> _Table:
        site = _given(arguments) | {"physical_network": arguments.physical_network}
        return _shown(self.request("POST", "edge-sites", body={"edge_site": site})["edge_site"])


class SetSite(_Command):
    """Set an edge site's properties"""

    positionals = (_SITE,)

    def get_parser(self, prog_name: str) -> ArgumentParser:
        parser = super().get_parser(prog_name)
        parser.add_argument("--name", help="New name")
        parser.add_argument("--description", help="New description")
        zone = parser.add_mutually_exclusive_group()
        zone.add_argument("--availability-zone", help="New zone, for its networks too")
        zone.add_argument("--no-availability-zone", action="store_true", help="Clear the zone")
        return parser

    def take_action(self, arguments: Namespace) -> None:
        site = _given(arguments) | ({"availability_zone": None} if arguments.no_availability_zone else {})
        self.request("PUT", "edge-sites", self.site(arguments)["id"], body={"edge_site": site})


class ShowSite(_Command, command.ShowOne):
    """Show an edge site"""

    positionals = (_SITE,)

    def take_action(self, arguments: Namespace) -> _Table:
        return _shown(self.site(arguments))


class DeleteSite(_Command):
    """Delete an edge site that has no networks"""

    positionals = (_SITE,)

    def take_action(self, arguments: Namespace) -> None:
        self.request("DELETE", "edge-sites", self.site(arguments)["id"])


class ListSites(_Command, command.Lister):
    """List edge sites"""

    def take_action(self, arguments: Namespace) -> _Table:
        return _table(
            self.collection("edge-sites"),
            id="ID",
            name="Name",
            physical_network="Physical Network",
            availability_zone="Availability Zone",
            hosts="Hosts",
        )


class ListSiteNetworks(_Command, command.Lister):
    """List an edge site's networks"""

    positionals = (_SITE,)

    def take_action(self, arguments: Namespace) -> _Table:
        networks = self.collection("networks", edge_site_id=self.site(arguments)["id"])
        return _table(networks, id="ID", name="Name", subnets="Subnets")
