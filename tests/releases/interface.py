"""Prints what the dpagent on the path offers to programs, one promise to a line.

It is run as a script, on a release as well as on the checkout.
"""

import argparse
import ast
import dataclasses
import enum
import hashlib
import importlib
import importlib.metadata
import inspect
from pathlib import Path

import dpagent
from dpagent.common.options import OPTIONS, TRANSPORT_URL

try:
    from dpagent.cli.parser import make_parser
except ImportError:
    # Release 20a255e.
    from dpagent.cli.main import make_parser

PUBLIC_MODULES = ("dpagent.extensions.api", "dpagent.extensions.testing")
PACKAGE = Path(dpagent.__file__).parent
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def _arguments(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, each in enumerate(parameters):
        if each.name.startswith("_"):
            continue
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"argument {name}({'*' if each.kind is each.VAR_POSITIONAL else '**'})"
            continue
        yield f"argument {name}({each.name})" + (f" at {position}" if each.kind in _POSITIONAL else "")
        if each.default is each.empty:
            yield f"required {name}({each.name})"


def _members(name, kind):
    if issubclass(kind, enum.Enum):
        yield from (f"name {name}.{member}" for member in kind.__members__)
        return
    own = [base for base in kind.__mro__ if base.__module__.startswith("dpagent")]
    if dataclasses.is_dataclass(kind) or issubclass(kind, tuple) or name.endswith("Harness"):
        yield from _arguments(name, kind)
    for base in own:
        for member in {*vars(base), *inspect.get_annotations(base), *_attributes(base)}:
            if not member.startswith("_"):
                yield f"name {name}.{member}"
                if inspect.isfunction(found := getattr(kind, member, None)) or inspect.ismethod(found):
                    yield from _arguments(f"{name}.{member}", found)


def _attributes(kind):
    """What its methods set on self."""
    nodes = ast.walk(ast.parse(inspect.getsource(kind)))
    stores = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return {node.attr for node in stores if getattr(node.value, "id", None) == "self"}


def names():
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            full = f"{module.__name__.rpartition('.')[2]}.{name}"
            yield f"name {full}"
            if inspect.isclass(value := getattr(module, name)):
                yield from _members(full, value)


def flags():
    [commands] = (each for each in make_parser()._actions if isinstance(each, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        yield f"name dpagent {command}"
        for action in parser._actions:
            for flag in action.option_strings or [action.metavar or action.dest]:
                yield f"argument dpagent {command}({flag})"
                yield from (f"argument dpagent {command}({flag} {choice})" for choice in action.choices or ())
                if action.required:
                    yield f"required dpagent {command}({flag})"


def options():
    sections = {**OPTIONS, "DEFAULT": [*OPTIONS["DEFAULT"], TRANSPORT_URL]}
    for point in importlib.metadata.distribution("dpagent").entry_points:
        yield f"entry point {point.group} {point.name}"
        if point.group.startswith("dpagent."):
            sections[point.name] = point.load().options
    for section, declared in sections.items():
        yield from (f"option [{section}] {each.dest}, by default {each.default!r}" for each in declared)


def server():
    """Read from the source, which only Neutron's venv can import."""
    for node in ast.walk(ast.parse((PACKAGE / "server/policies.py").read_text())):
        if isinstance(node, ast.Dict) and node.values and isinstance(node.values[0], ast.Tuple):
            yield from (
                f"route {way[0]} {way[1]}, rule {rule}" for rule, way in ast.literal_eval(node).items()
            )
    # A database that ran a migration never runs it again, so a released one may not change.
    for path in (PACKAGE / "server/migration/versions").glob("*/*/*.py"):
        digest = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        yield f"migration {path.stem} {digest}"


if __name__ == "__main__":
    print(*names(), *flags(), *options(), *server(), sep="\n")
