"""/edge-sites, and edge_site_id on networks."""

from neutron.api.extensions import ResourceExtension
from neutron.api.v2 import resource_helper
from neutron_lib.api.extensions import ExtensionDescriptor

from dpagent.server.hosts import Record

_LISTED = {"is_visible": True, "is_filter": True, "is_sort_key": True}
_FIXED = _LISTED | {"allow_post": True, "allow_put": False}
_EDITABLE = _LISTED | {"allow_post": True, "allow_put": True}

_SITES = {
    "edge_sites": {
        "id": _LISTED | {"allow_post": False, "allow_put": False, "primary_key": True},
        "project_id": _FIXED | {"validate": {"type:string": 255}, "required_by_policy": True},
        "name": _EDITABLE | {"validate": {"type:string": 255}, "default": ""},
        "description": _EDITABLE | {"validate": {"type:string": 255}, "default": ""},
        "physical_network": _FIXED | {"validate": {"type:not_empty_string": 64}},
        "availability_zone": _EDITABLE
        | {"validate": {"type:not_empty_string_or_none": 255}, "default": None},
        "hosts": {"allow_post": False, "allow_put": False, "is_visible": True},
    }
}
_NETWORKS = {
    "networks": {
        "edge_site_id": _FIXED
        | {
            "validate": {"type:uuid_or_none": None},
            "default": None,
            "enforce_policy": True,
            "is_sort_key": False,
        }
    }
}


class Edge_sites(ExtensionDescriptor):
    def get_name(self) -> str:
        return "Edge sites"

    def get_alias(self) -> str:
        return "edge-sites"

    def get_description(self) -> str:
        return "Networks that exist only on the hosts of one site"

    def get_updated(self) -> str:
        return "2026-12-25T00:00:00-00:00"

    def get_required_extensions(self) -> list[str]:
        return ["provider", "segment"]

    def get_extended_resources(self, version: str) -> Record:
        return _SITES | _NETWORKS if version == "2.0" else {}

    def get_resources(self) -> list[ResourceExtension]:
        plurals = resource_helper.build_plural_mappings({}, _SITES)
        return list(resource_helper.build_resource_info(plurals, _SITES, "dpagent", translate_name=True))
