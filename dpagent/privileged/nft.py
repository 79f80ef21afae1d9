"""nftables in the calling thread's namespace. For use inside verbs."""

import hashlib
import json
import re
import socket
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from dpagent.common.errors import Failure
from dpagent.privileged import daemons, dumps
from dpagent.privileged.checks import ID, checked

Json = dict[str, Any]

CORE_TABLE = "dpagent"
# A chain named so is a piece of a long one, and can be written and listed alone.
PIECE_PREFIX = "piece-"
PIECE = re.compile(PIECE_PREFIX + "[0-9a-f]{16}")
_FAMILY = "inet"
# None of these reaches beyond the namespace, as `log` or `queue` would.
_STATEMENTS = {
    "match",
    "accept",
    "drop",
    "reject",
    "return",
    "jump",
    "snat",
    "dnat",
    "limit",
    "ct helper",
    "mangle",
}
_NETLINK_NETFILTER = 12
_FAMILY_NUMBERS = {"inet": 1, "ip": 2, "arp": 3, "ip6": 10}
_GET_RULES, _GET_ELEMENTS = 0x0A07, 0x0A0D
_GET_GENERATION = struct.pack("=IHH12x", 20, 0x0A10, 1)


def _run(arguments: Sequence[str], commands: Sequence[Json] | None = None) -> str:
    feed = json.dumps({"nftables": commands}) if commands else ""
    return _call(["--json", *arguments], feed)


def _call(arguments: Sequence[str], feed: str) -> str:
    source = ["--file", "-"] if feed else []
    result = daemons.run(daemons.program("nft", "nftables"), *arguments, *source, feed=feed)
    if result.returncode:
        errors = (line.partition("Error: ")[2] for line in result.stderr.splitlines())
        raise Failure(f"nftables refuses the rules: {next(filter(None, errors), result.stderr[:200])}")
    return result.stdout


def load(text: str) -> None:
    """For the helper's own text only."""
    _call([], text)


def elements(family: str, table: str, name: str) -> list[bytes] | None:
    """The first keys of a set, or None if it does not exist. The nft program would cost a process."""
    from pyroute2.netlink import NLM_F_DUMP, NLM_F_REQUEST
    from pyroute2.netlink.nfnetlink.nftsocket import nft_set_elem_list_msg as Message

    request = Message()
    request["header"].update(type=_GET_ELEMENTS, flags=NLM_F_REQUEST | NLM_F_DUMP)
    request["nfgen_family"] = _FAMILY_NUMBERS[family]
    request["attrs"] = [("NFTA_SET_ELEM_LIST_TABLE", table), ("NFTA_SET_ELEM_LIST_SET", name)]
    request.encode()
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER) as kernel:
        kernel.send(request.data)
        data = kernel.recv(1 << 15)
    if struct.unpack_from("=4xH", data)[0] >> 8 != _GET_ELEMENTS >> 8:
        return None
    reply = Message(data)
    reply.decode()
    found = reply.get_attr("NFTA_SET_ELEM_LIST_ELEMENTS") or ()
    return [bytes(each.get_nested("NFTA_SET_ELEM_KEY", "NFTA_DATA_VALUE")) for each in found]


def listing() -> dict[tuple[str, str], str]:
    """A digest of each table and piece, by its family and its name, as in `table` or `table/piece`."""
    contents: defaultdict[tuple[str, str], list[object]] = defaultdict(list)
    pieces = set()
    for entry in json.loads(_run(["list", "ruleset"]))["nftables"]:
        [(kind, fields)] = entry.items()
        if kind == "metainfo":
            continue
        fields.pop("handle", None)
        table = fields["name" if kind == "table" else "table"]
        chain = fields.get("name" if kind == "chain" else "chain", "")
        if fields["family"] == _FAMILY and PIECE.fullmatch(chain):
            pieces.add((table, chain))
        else:
            contents[fields["family"], table].append(entry)
    digests = {table: _digest(json.dumps(content).encode()) for table, content in contents.items()}
    return digests | {(_FAMILY, "/".join(piece)): digest_of_piece(*piece) for piece in pieces}


def digest_of_piece(table: str, chain: str) -> str:
    """Of its rules as the kernel has them. The nft program would cost a process."""
    from pyroute2.netlink.nfnetlink.nftsocket import nft_rule_msg

    request = nft_rule_msg()
    request["nfgen_family"] = _FAMILY_NUMBERS[_FAMILY]
    request["attrs"] = [("NFTA_RULE_TABLE", table), ("NFTA_RULE_CHAIN", chain)]
    request.encode()
    rules = dumps.dump(_NETLINK_NETFILTER, _GET_RULES, bytes(request.data[dumps.HEADER.size :]))
    # The four bytes after the header hold the count of transactions.
    return _digest(b"".join(rule[dumps.HEADER.size + 4 :] for rule in rules))


def _digest(data: bytes) -> str:
    return hashlib.blake2s(data, digest_size=12).hexdigest()


def generation() -> int:
    """It grows by one with each transaction. The nft program can't tell it, and would cost a process."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER) as kernel:
        kernel.send(_GET_GENERATION)
        return int.from_bytes(kernel.recv(256)[24:28])


def delete(tables: Sequence[tuple[str, str]]) -> None:
    if tables:
        _run([], [{"delete": {"table": {"family": family, "name": name}}} for family, name in tables])


def replace(
    tables: Mapping[str, Sequence[Json] | None],
    pieces: Mapping[tuple[str, str], Sequence[Sequence[Json]] | None] = MappingProxyType({}),
    *,
    only_check: bool,
) -> None:
    """One transaction. `pieces` has rules by table and chain. None deletes a table or a piece."""
    commands = [command for table in tables.items() for command in _commands(*table)]
    chains = {key: {"chain": {"family": _FAMILY, "table": key[0], "name": key[1]}} for key in pieces}
    # Pieces jump to each other, so all are made and emptied before any is filled or deleted.
    commands += ({verb: chain} for chain in chains.values() for verb in ("add", "flush"))
    for key, rules in pieces.items():
        commands += [{"delete": chains[key]}] if rules is None else _rule_commands(*key, rules)
    _run(["--check"] if only_check else [], commands)


def _rule_commands(table: str, chain: str, rules: Sequence[Sequence[Json]]) -> Iterator[Json]:
    for rule in rules:
        if not all(statement.keys() <= _STATEMENTS for statement in rule):
            raise Failure("the privileged helper refuses that kind of rule")
        yield {"add": {"rule": {"family": _FAMILY, "table": table, "chain": chain, "expr": rule}}}


def _commands(name: str, chains: Sequence[Json] | None) -> Iterator[Json]:
    table = {"table": {"family": _FAMILY, "name": name}}
    # Adding it first lets the deletion succeed either way.
    yield from ({"add": table}, {"delete": table})
    if chains is None:
        return
    yield {"add": table}
    place = {"family": _FAMILY, "table": name}
    statements = (statement for chain in chains for rule in chain["rules"] for statement in rule)
    # A helper's object is named after its type and protocol.
    for helper in sorted({each["ct helper"] for each in statements if "ct helper" in each}):
        kind, _, protocol = helper.rpartition("/")
        yield {"add": {"ct helper": {**place, "name": helper, "type": kind, "protocol": protocol}}}
    for chain in chains:
        hook = dict(zip(("type", "hook", "prio"), chain.get("hook", ()), strict=False))
        yield {"add": {"chain": {**place, "name": checked(ID, chain["name"]), **hook}}}
    for chain in chains:
        yield from _rule_commands(name, chain["name"], chain["rules"])
