"""The results of `doctor`, and of the checks before a start."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

from dpagent.common.errors import Failure

LOG = logging.getLogger(__name__)

OK, WARNING, FAILED = "ok", "warning", "failed"


class Finding(NamedTuple):
    check: str
    result: str
    detail: str


def refuse(findings: Iterable[Finding]) -> None:
    """Raises Failure if any has failed."""
    failed = []
    for check, result, detail in findings:
        if result == FAILED:
            failed.append(f"{check}: {detail}")
        else:
            LOG.warning("%s: %s", check, detail)
    if failed:
        raise Failure(f"can't start, and nothing was changed: {'. '.join(failed)}")
