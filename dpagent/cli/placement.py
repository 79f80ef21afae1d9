"""Words for where the parts of a distributed router run."""

from typing import Any


def placement(router: dict[str, Any]) -> str:
    floating = [f"floating IP {address}" for address in router["floating_ips"]]
    here = ", ".join(["SNAT" if part == "snat" else part for part in router["parts"]] + floating)
    return f"here: {here or 'nothing'}" + (
        f"; SNAT on {', '.join(hosts)}" if (hosts := router["snat_hosts"]) else ""
    )
