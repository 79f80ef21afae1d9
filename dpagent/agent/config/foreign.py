"""Settings that are not ours: Neutron's, which may matter, and typing errors."""

from collections.abc import Iterable

from oslo_config import cfg

from dpagent.agent.config.ini import Setting
from dpagent.agent.config.neutron_options import NoMeaning, Refused, treatment
from dpagent.common.options import LENIENT_OPTIONS, OPTIONS
from dpagent.common.text import closest

# Neutron's own, past or present, which would pass for a typing error or a misplaced option of ours.
_LOOKALIKES = {
    "root_helper_daemon",
    "ovsdb_connection_timeout",
    "report_interval",
    "availability_zone",
    "metadata_port",
    "nova_metadata_ip",
}
_LIKENESS = 0.87
_LENIENT = set(map(id, LENIENT_OPTIONS))
_STRICT = {
    section: [option for option in options if id(option) not in _LENIENT]
    for section, options in OPTIONS.items()
}
_HOME = {option.dest: section for section, options in _STRICT.items() for option in options}


def refusal(setting: Setting) -> str | None:
    section, name = setting.section, setting.name
    if known := treatment(section, name):
        is_refused = isinstance(known, Refused) and known.applies_if(setting.value.lower())
        return known.reason if is_refused else None
    if name in _LOOKALIKES:
        return None
    if section not in OPTIONS:
        meant = closest(section, [known.lower() for known in OPTIONS], 0.65)
        home = _HOME.get(name)
        return f"unknown section; did you mean [{home}]?" if home and home.lower() == meant else None
    if name in _HOME:
        return f"this option belongs in [{_HOME[name]}]; move it there"
    return typing_error(setting, _STRICT[section])


def typing_error(setting: Setting, options: Iterable[cfg.Opt]) -> str | None:
    meant = closest(setting.name, [each.dest for each in options], _LIKENESS)
    return meant and f"unknown option; did you mean {meant!r}?"


def warning(setting: Setting) -> str | None:
    known = treatment(setting.section, setting.name)
    if isinstance(known, NoMeaning) and known.warns_if and known.warns_if(setting.value.lower()):
        return f"not in effect: {known.reason}"
    return None
