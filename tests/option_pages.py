"""The two pages of the docs that `tools/generate` writes from the options."""

from dpagent.agent.config.neutron_options import ENTRIES, Refused
from dpagent.agent.config.sample import default_text, sections
from dpagent.common.options import OPTIONS

_NOT_NEUTRONS = {
    "agent_user",
    "daemon_user",
    "exact_connection_limit",
    "extension_deadline",
    "health_probes",
    "firewall_bypass_extensions",
    "listen_address",
    "listen_port",
    "max_connections_per_port",
    "metadata_address",
    "model_file",
    "services",
}


def page() -> str:
    lines = [
        "# Options",
        "",
        "`tools/generate` writes this page from the code. "
        "[Configuration](configuration.md) says how files are read.",
    ]
    for section, options in sections():
        lines += ["", f"## `[{section}]`", "", "| Option | Default | Meaning |", "| --- | --- | --- |"]
        lines += [
            f"| `{each.dest}` | {default_text(each) and f'`{default_text(each)}`'} | {each.help} |"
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
        ("No meaning here", "These are accepted. `status` warns of those with a * if they are set.", False),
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
                lines.append(f"| `[{section}]` | {listed} | {treatment.reason} |")
    return "\n".join(lines) + "\n"


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
