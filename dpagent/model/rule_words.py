"""A rule as its owner would write it."""

import json

from dpagent.model.format.canonical import rule_fields
from dpagent.model.resources import RemoteSet, Rule
from dpagent.model.store import Store


def in_yaml(rule: Rule, store: Store | None = None) -> str:
    """Under Neutron, only `store` tells a remote group from the address group that stands for it."""
    fields = rule_fields(rule)
    members = (
        store.address_groups.get(rule.remote.id) if store and isinstance(rule.remote, RemoteSet) else None
    )
    if members and members.is_security_group:
        fields["remote_group"] = fields.pop("remote_address_group")
    return json.dumps(fields).replace('"', "")
