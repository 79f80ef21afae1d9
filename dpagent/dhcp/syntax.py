"""Writing values and lines as dnsmasq reads them. Pure."""

from collections.abc import Iterable
from ipaddress import IPv6Address

from dpagent.model.dhcp_options import DomainName, Item

# dnsmasq reads lines of about 1,000 characters, and would take the rest of one for a line of its own.
_LONGEST_LINE = 1000


def text_of(lines: Iterable[str], problems: list[str]) -> str:
    kept = []
    for line in lines:
        if len(line.encode()) > _LONGEST_LINE:
            problems.append(f"the setting {line[:60]!r}... is too long for dnsmasq, and is skipped")
        else:
            kept.append(f"{line}\n")
    return "".join(kept)


def item_text(item: Item) -> str:
    if isinstance(item, IPv6Address):
        return f"[{item}]"
    if isinstance(item, bytes):
        return item.hex(":")
    if isinstance(item, str) and not isinstance(item, DomainName):
        return '"' + item.replace("\\", "\\\\").replace('"', '\\"') + '"'
    return str(item)


def option_line(tag: str, version: int, code: int, items: Iterable[Item]) -> str:
    """With no items, the option is not sent at all."""
    return ",".join([f"tag:{tag}", f"option6:{code}" if version == 6 else str(code), *map(item_text, items)])
