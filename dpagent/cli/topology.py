"""`dpagent topology`."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from dpagent.cli.asking import ask, print_json
from dpagent.cli.picture import COLOURS, svg
from dpagent.cli.placement import placement
from dpagent.common.text import quote


def main(arguments: argparse.Namespace) -> int:
    topology = ask(arguments)
    if arguments.json:
        print_json(topology)
    elif arguments.format == "text":
        _print_tree(topology)
    else:
        print("\n".join(_dot(topology)) if arguments.format == "dot" else svg(topology))
    return 0


def _named(port: dict[str, Any]) -> str:
    return f"{port['id']} ({quote(port['name'])})" if port.get("name") else str(port["id"])


def _print_tree(topology: dict[str, Any]) -> None:
    from rich.text import Text
    from rich.tree import Tree

    from dpagent.cli.tables import console, harmless, state

    host = Tree(Text(topology["host"], "bold"))
    bridge = host.add(Text(topology["integration_bridge"], "bold"))
    states = {each["name"]: each["state"] for each in topology["namespaces"]}
    for segment in topology["segments"]:
        uplink = f" -> {segment['bridge']}" if segment["bridge"] else ""
        branch = bridge.add(
            Text.assemble(
                (f"segment {segment['id'] or 'unknown'}", "cyan"), harmless(f" ({segment['detail']}){uplink}")
            )
        )
        members = [(_named(port), port["addresses"], port["state"]) for port in segment["ports"]]
        members += [(each["name"], each["addresses"], states[each["name"]]) for each in segment["namespaces"]]
        for name, addresses, condition in members:
            branch.add(Text.assemble(" ".join([harmless(name), *addresses, ""]), state(condition)))
    for each in topology["bridges"]:
        host.add(Text.assemble((each["name"], "bold"), harmless(f" ({each['detail']})")))
    for each in topology.get("distributed_routers", ()):
        host.add(Text.assemble((f"router {each['id']}", "bold"), harmless(f" ({placement(each)})")))
    console().print(host)


def _dot(topology: dict[str, Any]) -> Iterator[str]:
    def quoted(*lines: str) -> str:
        return json.dumps("\n".join(lines), ensure_ascii=False)

    def node(kind: str, name: str, lines: list[str], colour: str) -> str:
        return (
            f"  {quoted(kind, name)} [label={quoted(name, *lines)}, fillcolor={quoted(COLOURS[colour][0])}];"
        )

    yield f"graph {quoted(topology['host'])} {{"
    yield '  rankdir=LR; node [shape=box, style="rounded,filled", fontname="sans-serif"];'
    yield f"  subgraph cluster_integration {{ label={quoted(topology['integration_bridge'])}; style=rounded;"
    yield from (
        "  " + node("segment", each["id"] or "unknown", [each["detail"]], "segment")
        for each in topology["segments"]
    )
    yield "  }"
    yield from (
        node("namespace", each["name"], [each["kind"]], "namespace") for each in topology["namespaces"]
    )
    yield from (node("bridge", each["name"], [each["detail"]], "bridge") for each in topology["bridges"])
    for segment in topology["segments"]:
        here = quoted("segment", segment["id"] or "unknown")
        for port in segment["ports"]:
            yield node("port", port["id"], [*port["addresses"], port["state"]], port["state"])
            yield f"  {quoted('port', port['id'])} -- {here};"
        for each in segment["namespaces"]:
            yield f"  {here} -- {quoted('namespace', each['name'])} [label={quoted(*each['addresses'])}];"
        if segment["bridge"]:
            yield f"  {here} -- {quoted('bridge', segment['bridge'])};"
    yield "}"
