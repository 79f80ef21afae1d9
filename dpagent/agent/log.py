"""The log: one line for each event, on standard error and in a file."""

import io
import logging
import os
import sys
from logging.handlers import WatchedFileHandler
from pathlib import Path

from dpagent.common.errors import explain
from dpagent.common.text import one_line

_SYSLOG_LEVELS = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}


class _OneLine(logging.Formatter):
    def __init__(self, for_journal: bool) -> None:
        super().__init__("%(message)s" if for_journal else "%(asctime)s %(levelname)s %(message)s")
        self._for_journal = for_journal

    def format(self, record: logging.LogRecord) -> str:
        line = one_line(super().format(record))
        return f"<{_SYSLOG_LEVELS.get(record.levelno, 2)}>{line}" if self._for_journal else line


class _File(WatchedFileHandler):
    """A full disk or a missing folder costs only the lines in the file, and `status` says so."""

    problem: str | None = None

    def emit(self, record: logging.LogRecord) -> None:
        self.problem = None
        try:
            super().emit(record)
        except OSError:
            self.handleError(record)

    def handleError(self, record: logging.LogRecord) -> None:
        self.problem = f"log_file can't be written: {explain(sys.exception() or OSError())}"


def copy_to(path: Path) -> None:
    handler = _File(path, encoding="utf-8", delay=True)
    handler.setFormatter(_OneLine(for_journal=False))
    logging.root.addHandler(handler)


def problem() -> str | None:
    return next((each.problem for each in logging.root.handlers if isinstance(each, _File)), None)


def _goes_to_journal() -> bool:
    status = os.fstat(sys.stderr.fileno())
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"


def set_up(*, debug: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine(_goes_to_journal()))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("dpagent").setLevel(logging.DEBUG if debug else logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # What an extension prints would otherwise be lost at the end.
        sys.stdout.reconfigure(line_buffering=True)
