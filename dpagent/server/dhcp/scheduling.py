"""Changing the bindings: one writer at a time in all the cloud, and then word to the agents."""

import logging
from collections.abc import Callable, Collection, Mapping, Set

from neutron.db.agentschedulers_db import services_available
from neutron_lib.context import Context, get_admin_context
from neutron_lib.db import api as db_api
from oslo_config import cfg
from oslo_db.exception import DBReferenceError

from dpagent.server.dhcp import agents, plan, store

LOG = logging.getLogger(__name__)

Decision = Callable[[Context, store.Snapshot], Mapping[str, plan.Network]]


def change(network_ids: Collection[str] | None, decide: Decision) -> None:
    """`decide` may be called more than once. Most calls find nothing to do, and then take no lock."""
    # A context of its own: the caller's may be a project's, or hold an older view of the database.
    context = get_admin_context()
    with db_api.CONTEXT_READER.using(context):
        if not _decide(context, network_ids, decide)[1]:
            return
    before, changed = _commit(network_ids, decide)
    for network in changed:
        old = before.networks[network.id]
        for verb, pairs in (
            ("gets", network.hosted() - old.hosted()),
            ("loses", old.hosted() - network.hosted()),
        ):
            for segment, agent in sorted(pairs):
                LOG.info("The DHCP agent on %s %s segment %s", before.agents[agent].host, verb, segment)
        try:
            agents.announce(get_admin_context(), old, network, before.agents)
        except Exception:
            LOG.exception(
                "The DHCP agents of network %s will learn of its change when they resync", network.id
            )


def _decide(
    context: Context, network_ids: Collection[str] | None, decide: Decision
) -> tuple[store.Snapshot, list[plan.Network]]:
    before = store.read(context, network_ids)
    return before, [each for each in decide(context, before).values() if each != before.networks[each.id]]


@db_api.retry_db_errors
def _commit(
    network_ids: Collection[str] | None, decide: Decision
) -> tuple[store.Snapshot, list[plan.Network]]:
    context = get_admin_context()
    # A network or an agent may be deleted meanwhile.
    with db_api.exc_to_retry(DBReferenceError), db_api.CONTEXT_WRITER.using(context):
        store.take_turn(context)
        before, changed = _decide(context, network_ids, decide)
        store.write(context, before, changed)
    return before, changed


def reconcile(
    network_ids: Collection[str] | None = None,
    *,
    lost: Set[str] = frozenset(),
    unsteady: Set[str] = frozenset(),
) -> None:
    """Adopt and schedule these networks, or all. `lost` agents are replaced, and not by `unsteady` ones."""

    def decide(context: Context, snapshot: store.Snapshot) -> dict[str, plan.Network]:
        adopted = {name: plan.adopt(network) for name, network in snapshot.networks.items()}
        if not cfg.CONF.network_auto_schedule:
            return adopted
        loads = store.read_loads(context)
        known = {
            name: plan.Agent(
                name,
                agent.host,
                agent.zone,
                loads[name],
                agent.reported_load,
                is_available=agent.is_alive and agent.is_enabled and name not in unsteady,
                is_lost=name in lost and not _is_serving(agent),
            )
            for name, agent in snapshot.agents.items()
        }
        return plan.schedule(adopted.values(), known, cfg.CONF.dhcp_agents_per_network)

    change(network_ids, decide)


def _is_serving(agent: store.DhcpAgent) -> bool:
    return agent.is_alive and bool(services_available(agent.is_enabled))


class Watch:
    """The periodic round. It alone replaces agents, and only on the word of two rounds in a row.

    After an outage of the broker all agents look dead, and the first one back must not be given everything.
    """

    def __init__(self, fails_over: bool) -> None:
        self._fails_over = fails_over
        self._silent: set[str] = set()

    def round(self) -> None:
        context = get_admin_context()
        with db_api.CONTEXT_READER.using(context):
            known = store.read(context, []).agents
        earlier, self._silent = (
            self._silent,
            {name for name, agent in known.items() if not _is_serving(agent)},
        )
        reconcile(lost=earlier if self._fails_over else set(), unsteady=earlier)
