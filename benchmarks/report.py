"""Figures as a Markdown table, and those that have a peer as an SVG chart."""

from collections.abc import Iterable
from xml.sax.saxutils import escape

from benchmarks.figure import Figure

TABLE_HEAD = "| Measurement | Median (range) | Bar |\n| --- | --- | --- |"

_WIDTH, _BAR_LEFT, _BAR_ROOM = 800, 190, 500
_LINE, _GAP = 20, 12
_OURS, _THEIRS = "#1f6feb", "#9aa4af"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def _amount(figure: Figure) -> str:
    return f"{_number(figure.value)} {figure.unit}".strip()


def _row(figure: Figure) -> str:
    ends = f" ({_number(min(figure.samples))} to {_number(max(figure.samples))})"
    limits = ("at most", figure.at_most), ("at least", figure.at_least)
    bar = "".join(f"{words} {_number(limit)}" for words, limit in limits if limit is not None)
    bar += ", MISSED" if figure.is_missed else ""
    return f"| {figure.name} | {_amount(figure)}{ends if len(figure.samples) > 1 else ''} | {bar} |"


def _peers(figure: Figure) -> list[Figure]:
    return [Figure(peer.name, peer.samples, figure.unit) for peer in figure.peers]


def rows(figure: Figure) -> list[str]:
    return [_row(figure), *(_row(peer._replace(name=f"... {peer.name}")) for peer in _peers(figure))]


def _bar(figure: Figure, longest: float, top: int, colour: str) -> str:
    width = max(figure.value / longest * _BAR_ROOM if longest else 0, 1)
    return (
        f'<text x="{_BAR_LEFT - 8}" y="{top + 12}" text-anchor="end">{escape(figure.name)}</text>'
        f'<rect x="{_BAR_LEFT}" y="{top}" width="{width:.0f}" height="15" fill="{colour}"/>'
        f'<text x="{_BAR_LEFT + width + 6:.0f}" y="{top + 12}">{escape(_amount(figure))}</text>'
    )


def chart(figures: Iterable[Figure]) -> str:
    """Each figure has a scale of its own."""
    lines, top = [], _GAP
    for figure in (figure for figure in figures if figure.peers):
        bars = [figure._replace(name="dpagent"), *_peers(figure)]
        title = figure.name + (" (more is better)" if figure.at_least else "")
        lines.append(f'<text x="12" y="{top + 13}" font-weight="bold">{escape(title)}</text>')
        for place, bar in enumerate(bars):
            longest = max(each.value for each in bars)
            lines.append(_bar(bar, longest, top + (place + 1) * _LINE, _THEIRS if place else _OURS))
        top += (len(bars) + 1) * _LINE + _GAP
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{top}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    return "\n".join([*head, *lines, "</svg>", ""])
