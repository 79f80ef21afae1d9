"""Names for the switch's numbers: whose a flow is, what its table is called, and what it is for."""

from dpagent.agent.agent import Agent
from dpagent.extensions.claims import Claim, Sort
from dpagent.model.share import Key
from dpagent.ovs.flow import Owner, Role, cookie, is_ours, owner_of
from dpagent.ovs.pipeline import layout


class Catalog:
    def __init__(self, agent: Agent) -> None:
        self._bridges = dict(agent.dataplane.bridges)
        self._identities: dict[str, dict[int, bytes]] = {}
        tables = [table for feature in agent.features.by_kind.values() for table in feature.tables]
        self._core = {(table.bridge, table.number): table.name for table in (*tables, layout.NEXT_EXTENSION)}
        self._owners = {Owner.CORE.value: "core", Owner.LEARNT.value: "learnt"}
        self._private: dict[tuple[str, int], str] = {}
        for text, number in agent.wiring.additions.ids.items():
            sort, *rest = text.split("/")
            claim = Claim(Sort(sort), *rest)
            if claim.sort is Sort.OWNER:
                self._owners[number] = claim.owner
            elif claim.sort is Sort.TABLE:
                self._private[claim.bridge, number] = f"{claim.owner}/{claim.name}"

    def table(self, bridge: str, number: int) -> str:
        role = self._bridges[bridge].role if bridge in self._bridges else None
        shared = role and (self._core.get((role, number)) or self._core.get((Role.EXTENSION, number)))
        return self._private.get((bridge, number)) or shared or str(number)

    def owner(self, flow_cookie: int) -> str:
        return self._owners.get(owner_of(flow_cookie), "unknown") if is_ours(flow_cookie) else "foreign"

    def keys(self, bridge: str, flow_cookie: int) -> tuple[Key, ...]:
        """The resources that want the flow."""
        if bridge not in self._bridges:
            return ()
        flows = self._bridges[bridge].flows
        if bridge not in self._identities:
            self._identities[bridge] = {
                cookie(flows.owner(name), name + actions): name for name, actions in flows.wanted.items()
            }
        return flows.keys_of(self._identities[bridge].get(flow_cookie, b""))
