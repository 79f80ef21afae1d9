"""`dpagent check`."""

import argparse
import gc
import json
import sys

from dpagent.model.format.canonical import canonical
from dpagent.sources.model_files import load_model


def main(arguments: argparse.Namespace) -> int:
    # A model has no cycles, and looking for them takes a third of the time.
    gc.disable()
    model, warnings = load_model(arguments.model)
    for warning in warnings:
        print(warning, file=sys.stderr)
    if arguments.json:
        print(json.dumps(canonical(model), indent=2))
    else:
        counts = {
            "networks": len(model.networks),
            "segments": sum(len(network.segments) for network in model.networks.values()),
            "ports": sum(not port.device_owner for port in model.ports.values()),
            "security groups": len(model.security_groups),
        }
        print(
            f"{arguments.model} is valid ({', '.join(f'{kind}: {count}' for kind, count in counts.items())})"
        )
    return 0
