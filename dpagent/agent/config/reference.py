"""The sample configuration and the options' reference, both made from the options themselves."""

import textwrap
from collections.abc import Iterator

from oslo_config import cfg

from dpagent.agent.config.neutron_options import ENTRIES, Refused
from dpagent.common.options import OPTIONS, TRANSPORT_URL

# What the service needs, where that is not the default.
_FOR_THE_SERVICE = {
    "state_path": "/var/lib/dpagent",
    "model_file": "/etc/dpagent/model.yaml",
    "daemon_user": "dpagent-daemon",
    "root_helper": "sudo /opt/dpagent/bin/dpagent-rootwrap /etc/dpagent/rootwrap.conf",
}
_NOT_NEUTRONS = {
    "agent_user",
    "daemon_user",
    "extension_deadline",
    "firewall_bypass_extensions",
    "listen_address",
    "listen_port",
    "max_connections_per_port",
    "metadata_address",
    "model_file",
    "services",
}


def _sections() -> Iterator[tuple[str, list[cfg.Opt]]]:
    for section, options in OPTIONS.items():
        yield (
            section,
            sorted(
                [*options, *([TRANSPORT_URL] if section == "DEFAULT" else [])], key=lambda each: each.dest
            ),
        )


def _default(option: cfg.Opt) -> str:
    value = option.default
    if isinstance(value, list):
        return ",".join(value)
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def sample() -> str:
    lines = ["# dpagent's configuration, as 'dpagent install' writes it. A change needs a restart."]
    for section, options in _sections():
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
                f"{option.dest} = {chosen}" if chosen else f"#{option.dest} = {_default(option)}".rstrip()
            )
    return "\n".join(lines) + "\n"


def page() -> str:
    lines = [
        "# Options",
        "",
        "`tools/generate` writes this page from the code. "
        "[Configuration](configuration.md) says how files are read.",
    ]
    for section, options in _sections():
        lines += ["", f"## `[{section}]`", "", "| Option | Default | Meaning |", "| --- | --- | --- |"]
        lines += [
            f"| `{each.dest}` | {_default(each) and f'`{_default(each)}`'} | {each.help} |"
            for each in options
        ]
    return "\n".join(lines) + "\n"


def neutron_page() -> str:
    lines = [
        "# Neutron's options",
        "",
        "What becomes of each option of Neutron 28's and 29's OVS, DHCP, L3 and metadata agents. "
        "`tools/generate` writes this page from the code, and a test compares it with Neutron's own list.",
        "",
        "## In effect",
        "",
        "[Options](options.md) describes these, and has dpagent's own too. "
        "`transport_url`, `control_exchange` and `[oslo_messaging_rabbit]` go to oslo.messaging as they are, "
        "except for `processname`, which is always `dpagent-<host>`.",
        "",
        "| Section | Options |",
        "| --- | --- |",
    ]
    for section, options in OPTIONS.items():
        if names := sorted({option.dest for option in options} - _NOT_NEUTRONS):
            lines.append(f"| `[{section}]` | {_listed(names)} |")
    for title, introduction, is_refused in (
        ("Refused", "The agent does not start while one of these asks for what it can't do.", True),
        ("No meaning here", "These are accepted. Those with a * draw a warning in `status` when set.", False),
    ):
        lines += [
            "",
            f"## {title}",
            "",
            introduction,
            "",
            "| Section | Options | Why |",
            "| --- | --- | --- |",
        ]
        for section, names_text, treatment in ENTRIES:
            if isinstance(treatment, Refused) == is_refused:
                star = " *" if not isinstance(treatment, Refused) and treatment.warns_if else ""
                listed = "Any" if names_text == "*" else _listed(names_text.split()) + star
                reason = treatment.reason[0].upper() + treatment.reason[1:]
                lines.append(f"| `[{section}]` | {listed} | {reason} |")
    return "\n".join(lines) + "\n"


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
