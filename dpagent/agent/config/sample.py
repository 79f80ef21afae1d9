"""The sample configuration, made from the options themselves."""

import textwrap
from collections.abc import Iterator

from oslo_config import cfg

from dpagent.common.options import OPTIONS, TRANSPORT_URL

# What the service needs, where that is not the default.
_FOR_THE_SERVICE = {
    "state_path": "/var/lib/dpagent",
    "model_file": "/etc/dpagent/model.yaml",
    "daemon_user": "dpagent-daemon",
    "root_helper": "sudo /opt/dpagent/bin/dpagent-rootwrap /etc/dpagent/rootwrap.conf",
}


def sections() -> Iterator[tuple[str, list[cfg.Opt]]]:
    for section, options in OPTIONS.items():
        yield (
            section,
            sorted(
                [*options, *([TRANSPORT_URL] if section == "DEFAULT" else [])], key=lambda each: each.dest
            ),
        )


def default_text(option: cfg.Opt) -> str:
    value = option.default
    if isinstance(value, list):
        return ",".join(map(str, value))
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def sample() -> str:
    lines = ["# dpagent's configuration, as 'dpagent install' writes it. A change needs a restart."]
    for section, options in sections():
        lines += ["", f"[{section}]"]
        for option in options:
            lines += [
                "",
                *textwrap.wrap(
                    str(option.help).replace("`", ""), 100, initial_indent="# ", subsequent_indent="# "
                ),
            ]
            chosen = _FOR_THE_SERVICE.get(option.dest)
            lines.append(
                f"{option.dest} = {chosen}" if chosen else f"#{option.dest} = {default_text(option)}".rstrip()
            )
    return "\n".join(lines) + "\n"
