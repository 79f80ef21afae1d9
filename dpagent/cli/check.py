"""`dpagent check`."""

import argparse
import gc
import json
import sys

from dpagent.extensions.registry import model_parser
from dpagent.model.format.canonical import canonical
from dpagent.model.format.reader import Reading
from dpagent.model.resources import Model
from dpagent.sources.model_files import load_model


def _is_under_neutron(arguments: argparse.Namespace) -> bool:
    from oslo_config import cfg

    from dpagent.agent.config.files import Configuration

    return Configuration(cfg.ConfigOpts(), arguments.config).messaging_ini() is not None


def _read(arguments: argparse.Namespace, *, uses_default_config: bool) -> Reading:
    # A model has no cycles, and looking for them takes a third of the time.
    gc.disable()
    under_neutron = bool(arguments.config or uses_default_config) and _is_under_neutron(arguments)
    reading = load_model(arguments.model, model_parser(under_neutron=under_neutron))
    for warning in reading.warnings:
        print(warning, file=sys.stderr)
    return reading


def checked_model(arguments: argparse.Namespace, *, uses_default_config: bool) -> Model:
    return _read(arguments, uses_default_config=uses_default_config).model


def main(arguments: argparse.Namespace) -> int:
    model, _, digest = _read(arguments, uses_default_config=False)
    if arguments.json:
        print(json.dumps(canonical(model), indent=2))
    else:
        counts = {
            "networks": len(model.networks),
            "segments": sum(len(network.segments) for network in model.networks.values()),
            "ports": sum(not port.device_owner for port in model.ports.values()),
            "security groups": len(model.security_groups),
            "routers": len(model.routers),
            "extensions": len(model.extensions),
        }
        print(
            f"{arguments.model} is valid ({', '.join(f'{kind}: {count}' for kind, count in counts.items())})"
        )
        print(f"digest: {digest}")
    return 0
