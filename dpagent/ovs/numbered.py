"""Groups and meters: the things in a bridge that flows name by number."""

import struct
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import NamedTuple, TypeVar

from dpagent.ovs import messages
from dpagent.ovs.codec import ofp
from dpagent.ovs.flow import owner_of_id

# A request's command or a dumped entry's length, then a group's type or a meter's flags, then the id.
_HEAD = struct.Struct("!H2sI")
_MULTIPART = struct.Struct("!H6x")
_BUCKET = struct.Struct("!HHII4x")
_BAND = struct.Struct("!HHII4x")
_ADD, _MODIFY, _DELETE = range(3)


_Name = TypeVar("_Name")


def differing(found: Mapping[_Name, bytes], wanted: Mapping[_Name, bytes]) -> Iterator[tuple[_Name, str]]:
    for name in found.keys() | wanted.keys():
        if found.get(name) != wanted.get(name):
            yield (
                name,
                "is missing" if name not in found else "was changed" if name in wanted else "is not wanted",
            )


class Family(NamedTuple):
    request: int
    listing: int
    dump: bytes


def _family(request: int, listing: int, selection: bytes = b"") -> Family:
    dump = messages.frame(ofp.OFPT_MULTIPART_REQUEST, _MULTIPART.pack(listing) + selection)
    return Family(request, listing, dump)


GROUPS = _family(ofp.OFPT_GROUP_MOD, ofp.OFPMP_GROUP_DESC)
METERS = _family(ofp.OFPT_METER_MOD, ofp.OFPMP_METER_CONFIG, struct.pack("!I4x", ofp.OFPM_ALL))


def group(buckets: Iterable[bytes], *, selects_one: bool) -> bytes:
    kind, weight = (ofp.OFPGT_SELECT, 1) if selects_one else (ofp.OFPGT_ALL, 0)
    return bytes((kind, 0)) + b"".join(
        _BUCKET.pack(_BUCKET.size + len(actions), weight, ofp.OFPP_ANY, ofp.OFPG_ANY) + actions
        for actions in buckets
    )


def meter(rate: int, burst: int, *, counts_packets: bool) -> bytes:
    flags = (ofp.OFPMF_PKTPS if counts_packets else ofp.OFPMF_KBPS) | ofp.OFPMF_BURST | ofp.OFPMF_STATS
    return int(flags).to_bytes(2) + _BAND.pack(ofp.OFPMBT_DROP, _BAND.size, rate, burst)


class Numbered:
    """The groups, or the meters, of one bridge. Those whose id is not one of ours are left alone."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._wanted: dict[int, bytes] = {}
        self._inherited: dict[int, bytes] = {}
        self._installed: dict[int, bytes] = {}
        self._dirty: set[int] = set()

    def want(self, number: int, content: bytes | None) -> None:
        if content is None:
            self._wanted.pop(number, None)
        else:
            self._wanted[number] = content
        self._dirty.add(number)

    def disinherit(self, owner: int) -> None:
        for number in [number for number in self._inherited if owner_of_id(number) == owner]:
            del self._inherited[number]
            self._dirty.add(number)

    def _read(self, replies: Iterable[messages.Message]) -> dict[int, bytes]:
        found = {}
        for reply in replies:
            for entry in (
                messages.entries(reply) if messages.is_multipart(reply, self._family.listing) else ()
            ):
                _, kind, number = _HEAD.unpack_from(entry)
                if owner_of_id(number) is not None:
                    found[number] = kind + entry[_HEAD.size :]
        return found

    def differences(self, replies: Iterable[messages.Message], noun: str) -> list[str]:
        wanted = self._inherited | self._wanted
        return [f"{noun} {number} {what}" for number, what in differing(self._read(replies), wanted)]

    def audit(self, replies: Iterable[messages.Message], heirs: Set[int]) -> None:
        self._installed = self._read(replies)
        self._inherited |= {
            number: each for number, each in self._installed.items() if owner_of_id(number) in heirs
        }
        self._dirty.update(self._installed, self._wanted, self._inherited)

    def _content(self, number: int) -> bytes | None:
        return self._wanted.get(number) or self._inherited.get(number)

    def additions(self) -> list[bytes]:
        requests = []
        for number in self._dirty:
            if (content := self._content(number)) and content != self._installed.get(number):
                requests.append(
                    self._request(_MODIFY if number in self._installed else _ADD, number, content)
                )
                self._installed[number] = content
        return requests

    def removals(self) -> list[bytes]:
        gone = [
            number for number in self._dirty if not self._content(number) and self._installed.pop(number, b"")
        ]
        self._dirty = set()
        return [self._request(_DELETE, number, bytes(2)) for number in gone]

    def _request(self, command: int, number: int, content: bytes) -> bytes:
        return messages.frame(self._family.request, _HEAD.pack(command, content[:2], number) + content[2:])
