"""A host's topology as SVG: ports on the left, a row for each segment, and what they lead to on the right."""

import math
from collections.abc import Iterator
from html import escape
from statistics import mean
from typing import Any

# Fill and outline.
COLOURS = {
    "active": ("#e6f4ea", "#2e8540"),
    **dict.fromkeys(("waiting", "down", "elsewhere"), ("#fff6dd", "#b7860b")),
    **dict.fromkeys(("error", "unknown", "unserved"), ("#fde8e7", "#c5372c")),
    "segment": ("#e3effd", "#2a6bc0"),
    "namespace": ("#f1e9fb", "#7a4bbd"),
    "bridge": ("#eceff3", "#566270"),
}

_WIDTH, _HEIGHT, _GAP, _MARGIN, _TOP, _SPAN = 168, 46, 12, 24, 104, 72
_PORTS_IN_A_LINE = 3
_LETTERS = 24

Topology = dict[str, Any]


def _text(x: float, y: float, words: str, style: str, letters: int = _LETTERS) -> str:
    words = words if words.isprintable() else ascii(words)
    short = words if len(words) <= letters else f"{words[: letters - 1]}…"
    return f'<text x="{x:g}" y="{y:g}" {style}>{escape(short)}<title>{escape(words)}</title></text>'


def _box(x: float, middle: float, name: str, detail: str, colour: str) -> str:
    fill, outline = COLOURS[colour]
    shape = f'x="{x:g}" y="{middle - _HEIGHT / 2:g}" width="{_WIDTH}" height="{_HEIGHT}" rx="8"'
    return (
        f'<rect {shape} fill="{fill}" stroke="{outline}"/>'
        + _text(
            x + _WIDTH / 2,
            middle - 3,
            name,
            'text-anchor="middle" font-size="13" font-weight="600" fill="#1c2330"',
            19,
        )
        + _text(x + _WIDTH / 2, middle + 14, detail, 'text-anchor="middle" font-size="11" fill="#4a5565"', 26)
    )


def _wire(start: tuple[float, float], end: tuple[float, float], colour: str) -> str:
    (x1, y1), (x2, y2) = start, end
    bend = (x1 + x2) / 2
    path = f"M{x1:g} {y1:g}C{bend:g} {y1:g} {bend:g} {y2:g} {x2:g} {y2:g}"
    return f'<path d="{path}" fill="none" stroke="{COLOURS[colour][1]}" stroke-width="1.6" opacity=".7"/>'


def _port_detail(port: dict[str, Any]) -> str:
    words = [*port["addresses"][:1], *([port["state"]] if port["state"] != "active" else [])]
    return ", ".join(words) or "no address"


def svg(topology: Topology) -> str:
    columns = (
        min(max((len(each["ports"]) for each in topology["segments"]), default=1), _PORTS_IN_A_LINE) or 1
    )
    spine = _MARGIN + columns * (_WIDTH + _GAP) + _SPAN / 2
    wires, boxes, rows, y = list[str](), list[str](), list[float](), float(_TOP)
    for segment in topology["segments"]:
        lines = max(math.ceil(len(segment["ports"]) / columns), 1)
        rows.append(y + (lines * (_HEIGHT + _GAP) - _GAP) / 2)
        for number, port in enumerate(segment["ports"]):
            line, place = divmod(number, columns)
            x, middle = (
                _MARGIN + (columns - 1 - place) * (_WIDTH + _GAP),
                y + line * (_HEIGHT + _GAP) + _HEIGHT / 2,
            )
            end = (x + _WIDTH + _GAP, middle) if place else (spine, rows[-1])
            wires.append(_wire((x + _WIDTH, middle), end, "segment"))
            boxes.append(_box(x, middle, port["id"], _port_detail(port), port["state"]))
        boxes.append(_box(spine, rows[-1], segment["id"] or "unknown", segment["detail"], "segment"))
        y += lines * (_HEIGHT + _GAP) + _GAP

    right, bottom = spine + _WIDTH + _SPAN * 1.5, float(_TOP - _GAP)
    for ideal, name, detail, colour, sources in sorted(_far_ends(topology, rows)):
        middle = max(min(ideal, y), bottom + _GAP + _HEIGHT / 2)
        wires += [_wire((spine + _WIDTH, row), (right, middle), colour) for row in sources]
        boxes.append(_box(right, middle, name, detail, colour))
        bottom = middle + _HEIGHT / 2

    width, height = right + _WIDTH + _MARGIN, max(y - _GAP, bottom) + _MARGIN
    frame = (
        f'x="{spine - 14:g}" y="{_TOP - 38}" width="{_WIDTH + 28}" '
        f'height="{max(y - _TOP + 28, 40):g}" rx="12"'
    )
    extensions = f"extensions: {', '.join(topology['extensions'])}" if topology["extensions"] else ""
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:g}" height="{height:g}" '
            f'viewBox="0 0 {width:g} {height:g}" font-family="sans-serif">',
            '<rect width="100%" height="100%" rx="12" fill="#ffffff" stroke="#d5dae1"/>',
            _text(_MARGIN, 38, topology["host"], 'font-size="20" font-weight="600" fill="#1c2330"', 64),
            _text(_MARGIN, 58, extensions, 'font-size="12" fill="#4a5565"', 100),
            f'<rect {frame} fill="#f6f8fa" stroke="#b8c0cb"/>',
            _text(
                spine + _WIDTH / 2,
                _TOP - 15,
                topology["integration_bridge"],
                'text-anchor="middle" font-size="14" font-weight="600" fill="#566270"',
            ),
            *wires,
            *boxes,
            "</svg>",
        ]
    )


def _far_ends(topology: Topology, rows: list[float]) -> Iterator[tuple[float, str, str, str, list[float]]]:
    """Namespaces and bridges, each with the height that it would like, and the rows that lead to it."""
    placed = list(zip(topology["segments"], rows, strict=True))
    for each in topology["namespaces"]:
        legs = [
            (row, leg)
            for segment, row in placed
            for leg in segment["namespaces"]
            if leg["name"] == each["name"]
        ]
        sources = [row for row, _ in legs]
        address = legs[0][1]["addresses"][:1] if len(legs) == 1 else []
        detail = ", ".join([each["kind"], *(address if each["state"] == "active" else [each["state"]])])
        yield mean(sources) if sources else math.inf, each["name"], detail, "namespace", sources
    for each in topology["bridges"]:
        sources = [row for segment, row in placed if segment["bridge"] == each["name"]]
        yield mean(sources) + 1 if sources else math.inf, each["name"], each["detail"], "bridge", sources
