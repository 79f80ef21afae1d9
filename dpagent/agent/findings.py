"""The results of `doctor`, and of the checks before a start."""

from typing import NamedTuple

OK, WARNING, FAILED = "ok", "warning", "failed"


class Finding(NamedTuple):
    check: str
    result: str
    detail: str
