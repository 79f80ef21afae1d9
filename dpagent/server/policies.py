"""The default policy: everything is for administrators."""

from oslo_policy import policy

_OPERATIONS = {
    "get_dhcp-segments": ("GET", "/agents/{agent_id}/dhcp-segments", "List a DHCP agent's segments"),
    "create_dhcp-segment": ("POST", "/agents/{agent_id}/dhcp-segments", "Add a segment to a DHCP agent"),
    "delete_dhcp-segment": (
        "DELETE",
        "/agents/{agent_id}/dhcp-segments/{segment_id}",
        "Remove a segment from a DHCP agent",
    ),
    "get_segment_dhcp-agents": ("GET", "/segments/{segment_id}/dhcp-agents", "List a segment's DHCP agents"),
    "create_edge_site": ("POST", "/edge-sites", "Create an edge site"),
    "get_edge_site": ("GET", "/edge-sites", "List or show edge sites"),
    "update_edge_site": ("PUT", "/edge-sites/{id}", "Update an edge site"),
    "delete_edge_site": ("DELETE", "/edge-sites/{id}", "Delete an edge site"),
    "create_network:edge_site_id": ("POST", "/networks", "Create a network at an edge site"),
}


def list_rules() -> list[policy.DocumentedRuleDefault]:
    return [
        policy.DocumentedRuleDefault(
            name, "rule:admin_only", description, [{"method": method, "path": path}], scope_types=["project"]
        )
        for name, (method, path, description) in _OPERATIONS.items()
    ]
