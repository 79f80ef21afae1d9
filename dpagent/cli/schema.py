"""`dpagent schema`."""

import argparse
import inspect
import json
import sys
import warnings
from typing import Any

from dpagent.extensions import registry
from dpagent.model.format import keys, shapes
from dpagent.model.format.survey import survey


def _section(name: str) -> shapes.Key:
    title = f"The section of the extension {name}."
    try:
        extension = registry.load(name)
    except LookupError as error:
        print(f"warning: extension {name!r} {error}, so its section may hold anything", file=sys.stderr)
        return shapes.Key({}, title)
    shape = survey(registry.guarded(extension.read_section), extension.descriptions)
    return shapes.Key(shape, inspect.cleandoc(extension.__doc__ or title))


def schema() -> dict[str, Any]:
    sections = shapes.mapping({name: _section(name) for name in registry.installed_names()})
    model = {**keys.MODEL, "extensions": keys.MODEL["extensions"]._replace(shape=sections)}
    return {
        # The newest draft that every editor knows.
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "dpagent model",
        "description": "A site's hosts, networks, ports, security groups and routers, or one file of them.",
        **shapes.mapping(model),
    }


def main(arguments: argparse.Namespace) -> int:
    # Those of the libraries that the extensions import.
    warnings.simplefilter("ignore")
    print(json.dumps(schema(), indent=2))
    return 0
