"""Reading `extensions.sfc`."""

from dpagent.extensions.api import Section
from dpagent.extensions.builtin.sfc.chains import Chain, End, Hop, Pair, Traffic, faults, misplacement, twins

MOST_HOPS, MOST_PAIRS = 16, 16
PORT_FIELDS = {6: "tcp", 17: "udp", 132: "sctp"}
_VERSION_OF = {1: 4, 58: 6}


def read(section: Section) -> dict[str, Chain]:
    entries = section.entries("chains")
    chains = {name: chain for name, entry in entries.items() if (chain := _chain(name, entry))}
    for name, why in (*faults(chains), *twins(chains, section.find_port)):
        entries[name].fail(why, "hops")
    for name, chain in chains.items():
        for hop in chain.hops:
            for pair in hop.pairs:
                if fault := misplacement(chain, hop, pair, section.find_port):
                    entries[name].fail(f"hop {hop.number}: {fault}; move one", "hops")
    return chains


def _chain(name: str, entry: Section) -> Chain | None:
    classifier = entry.child("classifier")
    source, traffic = classifier.need("source_port", classifier.port), _traffic(classifier)
    hops = tuple(_hop(each, number) for number, each in enumerate(entry.children("hops"), 1))
    is_symmetric, may_bypass = (bool(entry.get(key, entry.boolean)) for key in ("symmetric", "bypass"))
    if not 0 < len(hops) <= MOST_HOPS:
        entry.fail(f"it has {len(hops)} hops; give it 1 to {MOST_HOPS}", "hops")
    return Chain(name, source, traffic, hops, is_symmetric, may_bypass) if source else None


def _traffic(entry: Section) -> Traffic:
    protocol = entry.get("protocol", entry.protocol) or None
    source, destination = (
        End(entry.get(f"{end}_ip_prefix", entry.prefix), entry.get(ports, entry.port_range))
        for end, ports in (("source", "source_port_range"), ("destination", "destination_port"))
    )
    if (source.ports or destination.ports) and protocol not in PORT_FIELDS:
        entry.fail("a port number needs protocol tcp, udp or sctp", "protocol")
    version = entry.get("ip_version", entry.one_of("4", "6"))
    versions: set[int] = {end.prefix.version for end in (source, destination) if end.prefix}
    versions |= {each for each in (int(version or 0), _VERSION_OF.get(protocol or 0)) if each}
    if len(versions) > 1:
        entry.fail("it mixes IPv4 and IPv6, so nothing would match; make a chain for each")
    return Traffic(tuple(versions or (4, 6)), protocol, source, destination)


def _hop(entry: Section, number: int) -> Hop:
    members = entry.children("group") if entry.has("group") else [entry]
    if not 0 < len(members) <= MOST_PAIRS:
        entry.fail(f"the group has {len(members)} pairs; give it 1 to {MOST_PAIRS}", "group")
    ends = [(each.need("ingress", each.port), each.need("egress", each.port)) for each in members]
    pairs = tuple(Pair(ingress, egress) for ingress, egress in ends if ingress and egress)
    return Hop(pairs, bool(entry.get("routed", entry.boolean)), number)
