"""Keeping secrets out of the bundle."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

from dpagent.agent.config.ini import Setting
from dpagent.agent.config.neutron_options import treatment
from dpagent.common.options import OPTIONS

HIDDEN = "<hidden>"

_OURS = {(section, option.dest): option for section, options in OPTIONS.items() for option in options}
_SECRET_WORD = r"(?:pass[wp]|[_-]pass\b|[_-]pwd|secret|token|credential|psk|(?:api|private|auth).?key)"
_SECRET_NAME = re.compile(_SECRET_WORD, re.IGNORECASE)
_ASSIGNMENT = re.compile(
    rf"""({_SECRET_WORD}[\w-]{{0,40}}"? ?= ?)("(?:\\.|[^"\\])*"|'[^']*'|\S+)""", re.IGNORECASE
)
# Up to the last @, since a password may hold anything and a URL may name several brokers.
_ACCOUNTS = re.compile(r"(?<=://)\S*@")
_PASSWORD = re.compile(r"(?:://|,)[^:@,/]*:(.*?)@(?=[^@,]*$|[^@,]*,[^:@,/]*:)")
# A shorter one would be found by chance all over the bundle, which would give it away.
_SHORTEST_SOUGHT = 4


def _is_secret(setting: Setting) -> bool:
    option = _OURS.get((setting.section, setting.name))
    return option.secret if option else bool(_SECRET_NAME.search(setting.name))


class Redactor:
    """Hides what looks like a secret, and the configuration's own secrets wherever they turn up."""

    def __init__(self, settings: Iterable[Setting]) -> None:
        secrets: set[str] = set()
        for setting in settings:
            found = _PASSWORD.findall(setting.value) if "://" in setting.value else []
            found += [setting.value] if _is_secret(setting) and not found else []
            secrets.update(found, map(unquote, found), (each.replace("$$", "$") for each in found))
        sought = sorted((each for each in secrets if len(each) >= _SHORTEST_SOUGHT), key=len, reverse=True)
        self._known = re.compile("|".join(map(re.escape, sought))) if sought else None

    def text(self, text: str) -> str:
        text = self._known.sub(HIDDEN, text) if self._known else text
        return _ASSIGNMENT.sub(rf"\1{HIDDEN}", _ACCOUNTS.sub(f"{HIDDEN}@", text))

    def data(self, value: object) -> object:
        """For JSON."""
        if isinstance(value, dict):
            return {self.text(key): self.data(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self.data, value))
        return self.text(value) if isinstance(value, str) else value


def shown_value(setting: Setting) -> str:
    """Nothing tells which options of other programs are secret, so all of their values are hidden."""
    key, value = (setting.section, setting.name), " ".join(setting.value.splitlines())
    if key == ("DEFAULT", "transport_url"):
        scheme, has_scheme, rest = value.partition("://")
        return f"{scheme}://{HIDDEN}@{rest.rpartition('@')[2].partition('?')[0]}" if has_scheme else HIDDEN
    is_known = key in _OURS or treatment(*key)
    return value if not value or (is_known and not _is_secret(setting)) else HIDDEN
