"""What extensions hand to a router."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Any

# What one extension adds to one router, as JSON under these keys.
Parts = Mapping[str, Any]
TABLE, TRANSLATIONS, ADDRESSES, ROUTES = "table", "translations", "addresses", "routes"


@dataclass(frozen=True, slots=True)
class ExtensionInput:
    """What the extensions say about one router."""

    stated: Mapping[str, Parts] = field(default_factory=dict)
    # These keep the saved parts that they have not stated anew.
    not_ready: Set[str] = frozenset()
    fail_closed: Set[str] = frozenset()
    # The fail-closed ones that say that they don't know yet.
    unsure: Set[str] = frozenset()
    # Why the router must forward nothing.
    hold: str | None = None
