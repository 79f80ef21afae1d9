"""Reading ini files as people save them, keeping each setting's line.

oslo.config's own reader takes a byte-order mark for text, an indented option for more of the one
above, and a trailing comment for part of the value.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dpagent.common.errors import BadInput
from dpagent.common.text import NotText, decode, quote

_MAX_BYTES = 4 * 1024 * 1024
_SECTION = re.compile(r"\[\s*([^\]\s][^\]]*?)\s*\]\s*([#;].*)?")
_SETTING = re.compile(r"([\w.-]+)\s*([=:])\s*(.*)")
_QUOTED = re.compile(r"""(["'])([^"']*)\1\s*([#;].*)?""")
_COMMENT = re.compile(r"(^|\s)[#;](\s.*)?$|\s[#;].*")


class Setting(NamedTuple):
    section: str
    name: str
    value: str
    place: str

    def __str__(self) -> str:
        # A URL may hold a password.
        shown = "" if "://" in self.value else f" = {quote(self.value)}"
        return f"{self.place}: [{self.section}] {self.name}{shown}"


def read_ini(path: Path) -> list[Setting]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise BadInput(f"{path}:1: the file is larger than the limit of {_MAX_BYTES >> 20} MiB")
        return [setting._replace(value=_unquoted(setting.value)) for setting in _parse(path, decode(data))]
    except OSError as error:
        raise BadInput(f"can't read the configuration {str(path)!r}: {error.strerror}") from None
    except NotText as error:
        raise BadInput(f"{path}:{error.line}: {error}") from None


def _unquoted(value: str) -> str:
    quoted = _QUOTED.fullmatch(value)
    return quoted[2] if quoted else value


def _without_comment(value: str) -> str:
    quoted = _QUOTED.fullmatch(value)
    return value[: quoted.end(2) + 1] if quoted else _COMMENT.sub("", value).strip()


def _parse(path: Path, text: str) -> Iterator[Setting]:
    section, open_setting = None, None
    for number, raw in enumerate(text.split("\n"), 1):
        line = raw.strip()
        if not line or line[0] in "#;":
            continue
        header, setting = _SECTION.fullmatch(line), _SETTING.fullmatch(line)
        # "physnet:bridge" under a list looks like a setting with a colon, but has no space after it.
        is_setting = setting and (setting[2] == "=" or not raw[0].isspace() or ": " in line)
        if open_setting and raw[0].isspace() and not header and not is_setting:
            open_setting = open_setting._replace(
                value=f"{open_setting.value}\n{_without_comment(line)}".strip()
            )
            continue
        if open_setting:
            yield open_setting
            open_setting = None
        if header:
            section = "DEFAULT" if header[1].lower() == "default" else header[1].lower()
        elif not setting:
            raise BadInput(f"{path}:{number}: {quote(line)} is neither a [section] nor 'name = value'")
        elif section is None:
            raise BadInput(f"{path}:{number}: {quote(line)} is above every section; put [DEFAULT] first")
        else:
            open_setting = Setting(
                section, setting[1].lower(), _without_comment(setting[3]), f"{path}:{number}"
            )
    if open_setting:
        yield open_setting
