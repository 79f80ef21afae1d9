"""Figures as a Markdown table, and those that have a peer as an SVG chart."""

from collections.abc import Iterable
from xml.sax.saxutils import escape

from benchmarks.figure import Figure

TABLE_HEAD = "| Measurement | Median (range) | At most |\n| --- | --- | --- |"

_WIDTH, _BAR_LEFT, _BAR_ROOM = 760, 150, 500
_LINE, _BLOCK = 20, 72
_OURS, _THEIRS = "#1f6feb", "#9aa4af"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def _amount(figure: Figure) -> str:
    return f"{_number(figure.value)} {figure.unit}".strip()


def _row(figure: Figure) -> str:
    ends = f" ({_number(min(figure.samples))} to {_number(max(figure.samples))})"
    bar = "" if figure.at_most is None else f"{figure.at_most:,g}" + (", MISSED" if figure.is_missed else "")
    return f"| {figure.name} | {_amount(figure)}{ends if len(figure.samples) > 1 else ''} | {bar} |"


def _peer(figure: Figure) -> Figure | None:
    return figure.peer and Figure(figure.peer.name, figure.peer.samples, figure.unit)


def rows(figure: Figure) -> list[str]:
    peer = _peer(figure)
    return [_row(figure), *([_row(peer._replace(name=f"... {peer.name}"))] if peer else [])]


def _bar(figure: Figure, longest: float, top: int, colour: str) -> str:
    width = max(figure.value / longest * _BAR_ROOM if longest else 0, 1)
    return (
        f'<text x="{_BAR_LEFT - 8}" y="{top + 12}" text-anchor="end">{escape(figure.name)}</text>'
        f'<rect x="{_BAR_LEFT}" y="{top}" width="{width:.0f}" height="15" fill="{colour}"/>'
        f'<text x="{_BAR_LEFT + width + 6:.0f}" y="{top + 12}">{escape(_amount(figure))}</text>'
    )


def chart(figures: Iterable[Figure]) -> str:
    """Each pair has a scale of its own, and less is better in all."""
    pairs = [(figure, peer) for figure in figures if (peer := _peer(figure))]
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{len(pairs) * _BLOCK + 12}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for number, (figure, peer) in enumerate(pairs):
        top, longest = number * _BLOCK + 8, max(figure.value, peer.value)
        lines += [
            f'<text x="12" y="{top + 13}" font-weight="bold">{escape(figure.name)}</text>',
            _bar(figure._replace(name="dpagent"), longest, top + _LINE, _OURS),
            _bar(peer, longest, top + 2 * _LINE, _THEIRS),
        ]
    return "\n".join([*lines, "</svg>", ""])
