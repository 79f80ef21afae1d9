"""The operator's own settings for dnsmasq, which may name files that only root can use. For inside verbs."""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

from oslo_config import cfg

from dpagent.common.errors import Failure
from dpagent.common.text import NotText, decode

_SETTING = re.compile(r"""\s*([\w-]+)\s*=\s*"?([^"]*?)"?\s*(\s#.*)?""")
# dnsmasq is started as daemon_user, and would end if these named someone who does not exist here.
_IDENTITY = ("user", "group")


class OwnSettings(NamedTuple):
    # For dnsmasq's standard input.
    text: str
    # To be opened for it, as its standard error.
    log: Path | None

    @property
    def has_servers_file(self) -> bool:
        return bool(re.search(r"^\s*servers-file\s*=", self.text, re.MULTILINE))

    @property
    def arguments(self) -> list[str]:
        if not self.text:
            return ["--conf-file=/dev/null"]
        # No client has this tag. It makes the command line differ when the settings do.
        digest = hashlib.blake2s(repr(self).encode(), digest_size=8).hexdigest()
        return ["--conf-file=-", f"--dhcp-ignore=tag:settings-{digest}"]


def _operators_lines() -> list[str]:
    path = cfg.CONF.dnsmasq_config_file
    try:
        return decode(Path(path).read_bytes()).splitlines() if path else []
    except OSError as error:
        raise Failure(f"can't read dnsmasq_config_file {path!r}: {error.strerror}") from None
    except NotText as error:
        raise Failure(f"{path}:{error.line}: {error}") from None


def own_settings(segment_id: str) -> OwnSettings:
    conf, lines, log = cfg.CONF, [], None
    for line in _operators_lines():
        setting = _SETTING.fullmatch(line)
        name, value = (setting[1], setting[2]) if setting else ("", "")
        is_file = value.startswith("/") and not value.startswith("/dev/")
        if name == "log-facility" and (is_file or conf.dnsmasq_base_log_dir):
            log, line = Path(value), ""
        # An empty line keeps the numbers in dnsmasq's own complaints right.
        lines.append("" if name in _IDENTITY else line)
    if conf.dnsmasq_base_log_dir:
        log = Path(conf.dnsmasq_base_log_dir, segment_id, "dhcp_dns_log")
        lines += [flag for flag in ("log-queries", "log-dhcp") if flag not in lines]
    if log:
        lines.append("log-facility=-")
    for option, seconds in (("T1", conf.dhcp_renewal_time), ("T2", conf.dhcp_rebinding_time)):
        if seconds:
            lines.append(f"dhcp-option-force=option:{option},{seconds}")
    if conf.dnsmasq_txt_record:
        lines.append(f"txt-record={conf.dnsmasq_txt_record}")
    return OwnSettings("".join(f"{line}\n" for line in lines), log)


def released_arguments() -> list[str] | None:
    """How release 20a255e passed the same settings, if it could. An upgrade leaves such a server running."""
    conf = cfg.CONF
    newer = (
        conf.dnsmasq_base_log_dir,
        conf.dhcp_renewal_time,
        conf.dhcp_rebinding_time,
        conf.dnsmasq_txt_record,
    )
    return None if any(newer) else [f"--conf-file={conf.dnsmasq_config_file or '/dev/null'}"]
