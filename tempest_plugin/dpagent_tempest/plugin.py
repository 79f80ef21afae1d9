"""Where tempest finds the tests, and their options."""

from pathlib import Path

from oslo_config import cfg
from tempest.test_discover.plugins import TempestPlugin

_OPTIONS = [
    cfg.StrOpt(
        "physnet",
        default="public",
        help="A physnet with a range of VLANs and no edge site. The host of a live DHCP agent reaches it.",
    ),
    cfg.StrOpt(
        "unreached_physnet",
        default="unreached",
        help="A physnet with a range of VLANs and no edge site. No host reaches it.",
    ),
]


class Plugin(TempestPlugin):
    def load_tests(self) -> tuple[str, str]:
        package = Path(__file__).parent
        return str(package / "tests"), str(package.parent)

    def register_opts(self, conf: cfg.ConfigOpts) -> None:
        conf.register_opts(_OPTIONS, group="dpagent")

    def get_opt_lists(self) -> list[tuple[str, list[cfg.Opt]]]:
        return [("dpagent", _OPTIONS)]
