"""The entries that concern one resource."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from operator import attrgetter
from typing import Any

from dpagent.agent.explain.naming import AmbiguousPort, UnknownPort, find_port
from dpagent.agent.history.journal import Entry, Event, Subject
from dpagent.common.errors import Failure
from dpagent.common.text import quote, suggestion
from dpagent.model.view import HostView

_OF_GROUPS = Subject.GROUP, Subject.MEMBERS


def report(entries: Iterable[Entry], text: str | None, view: HostView | None) -> dict[str, Any]:
    """`view` is None while no agent runs."""
    chosen = sorted(entries, key=attrgetter("time"))
    if text is not None:
        chosen = list(_concerning(chosen, _identify(chosen, text, view), view))
    return {"history": list(map(_shown, chosen))}


def _identify(entries: Sequence[Entry], text: str, view: HostView | None) -> str:
    """What has left the model is still found by its name, or by the start of its id."""
    ids = {each.id for each in entries}
    if text in ids or (view and (text in view.store.routers or text in view.store.security_groups)):
        return text
    with contextlib.suppress(UnknownPort):
        if view:
            return find_port(view, text)
    named = {each.id for each in entries if each.name == text}
    found = sorted(named or (each for each in ids if each.startswith(text))) if text else []
    if len(found) > 1:
        raise AmbiguousPort(f"{quote(text)} fits {', '.join(map(quote, found[:20]))}; give one's id")
    if not found:
        hint = suggestion(text, ids, "'dpagent history' lists all of it")
        raise Failure(f"the history has nothing about {quote(text)}; {hint}")
    return found[0]


def _concerning(entries: Sequence[Entry], resource: str, view: HostView | None) -> Iterator[Entry]:
    """A port's history has its groups' while it was in them, and the host's outages while it was here."""
    first = next((each for each in entries if (each.kind, each.id) == (Subject.PORT, resource)), None)
    port = view.store.ports.get(resource) if view else None
    # Its first entries may have made room for newer ones.
    is_here = first.event is not Event.ADDED if first else bool(view and resource in view.verdicts)
    groups = (first.groups if first else port and port.security_groups) or ()
    for each in entries:
        if each.id == resource:
            if each.kind is Subject.PORT:
                is_here, groups = each.event is not Event.REMOVED, each.groups
            yield each
        elif each.kind in _OF_GROUPS:
            if resource in each.groups or (is_here and not {each.id, *each.groups}.isdisjoint(groups)):
                yield each
        elif is_here and each.event in (Event.OUTAGE, Event.RECOVERED):
            yield each


def _shown(entry: Entry) -> dict[str, Any]:
    return {
        "time": datetime.fromtimestamp(entry.time).astimezone().isoformat(timespec="milliseconds"),
        "kind": entry.kind,
        "resource": entry.id,
        "name": entry.name or None,
        "event": entry.event,
        "detail": entry.detail,
    }
