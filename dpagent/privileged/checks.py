"""Checking what a verb is given."""

import functools
import re
from pathlib import Path

from oslo_config import cfg

from dpagent.common.errors import Failure

ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
NAMESPACE = re.compile(f"q(router|dhcp)-{ID.pattern}")
MAC = re.compile(r"[0-9a-f]{2}(:[0-9a-f]{2}){5}")
ADDRESS = re.compile(r"[0-9a-f.:]+(/[0-9]+)?")


def checked(pattern: re.Pattern[str], text: str) -> str:
    if not isinstance(text, str) or not pattern.fullmatch(text):
        raise Failure(f"the privileged helper refuses the name {text!r}")
    return text


@functools.cache
def state_path() -> Path:
    return Path(cfg.CONF.state_path).resolve()
