"""Feeding the configuration files to oslo.config."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from oslo_config import cfg

from dpagent.agent.config import foreign
from dpagent.agent.config.ini import Setting, read_ini
from dpagent.common.errors import BadInput
from dpagent.common.options import MAY_BE_EMPTY, OPTIONS

DEFAULT_FILE = Path("/etc/dpagent/dpagent.conf")
DEFAULT_FOLDER = Path("/etc/dpagent/conf.d")

_T = TypeVar("_T")
_KNOWN = {(section, option.dest): option for section, options in OPTIONS.items() for option in options}
_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)")
_UNION = ("agent", "extensions")


class Configuration:
    """The merged files. Faults are collected, each with its file and line, until `raise_if_wrong`."""

    def __init__(self, conf: cfg.ConfigOpts, paths: Sequence[tuple[str, Path]]) -> None:
        """`paths` are the command line's ("--config-file" or "--config-dir", path) pairs, in order."""
        self._conf = conf
        self.errors: list[str] = []
        self._settings: dict[tuple[str, str], Setting] = {}
        self._known = dict(_KNOWN)
        self._foreign: dict[tuple[str, str], Setting] = {}
        paths = paths or _default_paths()
        self.arguments = [text for flag, path in paths for text in (flag, str(path.absolute()))]
        for file in config_files(paths):
            for setting in read_ini(file):
                self._take(setting)
        for (section, _), option in _KNOWN.items():
            conf.register_opt(option, group=None if section == "DEFAULT" else section)
        conf([], default_config_files=[], default_config_dirs=[], use_env=False)
        for key in _KNOWN:
            if key in self._settings:
                self._apply(self._settings[key])
        self.state_path = Path(conf.state_path).resolve()
        # The helper changes its working folder.
        conf.set_override("state_path", str(self.state_path).replace("$", "$$"))

    def add_group(self, name: str, options: Sequence[cfg.Opt]) -> Any:
        """Read an extension's own section. Raises LookupError with words that follow its name."""
        section = name.lower()
        if options and section in map(str.lower, OPTIONS):
            raise LookupError(f"has options, and [{name}] is the agent's own section")
        if not options:
            return None
        self._conf.register_opts(options, group=section)
        self._known |= {(section, option.dest): option for option in options}
        for key, setting in list(self._foreign.items()):
            if key in self._known:
                self._settings[key] = self._foreign.pop(key)
                self._apply(setting)
            elif key[0] == section and (reason := foreign.typing_error(setting, options)):
                self.errors.append(f"{setting}: {reason}")
        for option in options:
            if option.required and self.raw(section, option.dest) is None:
                self.fail(section, option.dest, "is not set, and the extension needs it")
        return self._conf[section]

    def _take(self, setting: Setting) -> None:
        key = setting.section, setting.name
        if key not in _KNOWN:
            self._foreign[key] = setting
            return
        # Neutron's rootwrap runs Neutron's venv, which lacks our helper.
        if key == ("agent", "root_helper") and "neutron-rootwrap" in setting.value:
            return
        if key == _UNION and key in self._settings:
            setting = setting._replace(value=f"{self._settings[key].value},{setting.value}".strip(","))
        self._settings[key] = setting

    def _apply(self, setting: Setting) -> None:
        value, option = setting.value, self._known[setting.section, setting.name]
        is_secret = option.secret
        if is_secret:
            setting = setting._replace(value="...")
        if isinstance(option, cfg.ListOpt):
            items = (item.strip(" \t\"'") for item in value.replace("\n", ",").split(","))
            value = ",".join(filter(None, items))
        elif not value and option not in MAY_BE_EMPTY:
            return
        elif not value.isprintable():
            self.errors.append(f"{setting}: the value holds a line break or a control character; remove it")
            return
        group = None if setting.section == "DEFAULT" else setting.section
        for name in _VARIABLE.findall(value.replace("$$", "")):
            if name == setting.name or ("DEFAULT", name) not in _KNOWN:
                self.errors.append(
                    f"{setting}: ${'...' if is_secret else name} is not an option; write $$ for a dollar sign"
                )
                return
        try:
            self._conf.set_override(setting.name, value, group)
            self.raw(setting.section, setting.name)
        except (ValueError, cfg.Error, RecursionError) as error:
            self._conf.clear_override(setting.name, group)
            self.errors.append(f"{setting}: {error}")

    def raw(self, section: str, name: str) -> Any:
        return (self._conf if section == "DEFAULT" else self._conf[section])[name]

    def get(self, section: str, name: str, convert: Callable[[str], _T]) -> _T | None:
        value = self.raw(section, name)
        converted = self._converted(section, name, [value] if value else [], convert)
        return converted[0] if converted else None

    def each(self, section: str, name: str, convert: Callable[[str], _T]) -> list[_T]:
        return list(dict.fromkeys(self._converted(section, name, self.raw(section, name), convert)))

    def _converted(self, section: str, name: str, texts: list[str], convert: Callable[[str], _T]) -> list[_T]:
        converted = []
        for text in texts:
            try:
                converted.append(convert(text))
            except ValueError as error:
                self.fail(section, name, f"{text!r} {error}")
        return converted

    def fail(self, section: str, name: str, message: str) -> None:
        setting = self._settings.get((section, name))
        self.errors.append(f"{f'{setting.place}: ' if setting else ''}[{section}] {name}: {message}")

    def messaging_ini(self) -> str | None:
        """The settings that are oslo.messaging's to read, if there is a transport_url."""
        url = self._foreign.get(("DEFAULT", "transport_url"))
        if not url or not url.value:
            return None
        lines = []
        for section in ("DEFAULT", "oslo_messaging_rabbit", "oslo_concurrency"):
            settings = [each for each in (self._settings | self._foreign).values() if each.section == section]
            lines += [
                f"[{section}]",
                *(f"{each.name} = {' '.join(each.value.splitlines())}" for each in settings),
            ]
        return "\n".join(lines) + "\n"

    def refuse_unsupported(self) -> None:
        self.errors += [
            f"{each}: {reason}" for each in self._foreign.values() if (reason := foreign.refusal(each))
        ]

    def foreign_value(self, section: str, name: str) -> str:
        setting = self._foreign.get((section, name))
        return setting.value if setting else ""

    def warnings(self) -> list[str]:
        return [f"{each}: {reason}" for each in self._foreign.values() if (reason := foreign.warning(each))]

    def raise_if_wrong(self) -> None:
        if self.errors:
            raise BadInput("\n".join(self.errors))


def _default_paths() -> list[tuple[str, Path]]:
    folders = [("--config-dir", DEFAULT_FOLDER)] if DEFAULT_FOLDER.is_dir() else []
    return [*folders, ("--config-file", DEFAULT_FILE)] if DEFAULT_FILE.exists() else []


def config_files(paths: Sequence[tuple[str, Path]]) -> Iterator[Path]:
    for flag, path in paths or _default_paths():
        yield from _files_in(path) if flag == "--config-dir" else [path]


def _files_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise BadInput(f"--config-dir {str(folder)!r} is not a folder")
    return sorted(folder.glob("[!.]*.conf"))
