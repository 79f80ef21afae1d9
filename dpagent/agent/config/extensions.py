"""Importing the extensions that are switched on, and reading their own options."""

from dpagent.agent.config.files import Configuration
from dpagent.agent.config.settings import Settings
from dpagent.extensions import registry
from dpagent.extensions.manager import Loaded

# Where Neutron keeps the options of an extension with that name.
_SECTIONS = {"log": "network_log"}


def load_extensions(config: Configuration, settings: Settings) -> list[Loaded]:
    """Raises BadInput with every fault found."""
    loaded = []
    for name in settings.extensions:
        try:
            kind = registry.load(name)
            conf = config.add_group(_SECTIONS.get(name, name), kind.options)
        except LookupError as error:
            config.fail("agent", "extensions", f"the extension {name!r} {error}; mend it, or remove it")
        else:
            loaded.append(Loaded(name, kind, conf, name in settings.firewall_bypass_extensions))
    config.raise_if_wrong()
    return loaded
