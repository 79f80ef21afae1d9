"""A program that was written against a release keeps working."""

import subprocess
import sys

import pytest

from tests.releases import FOLDER, RELEASES, Record, python_of


def interface(*python):
    command = [*python, FOLDER / "interface.py"]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()


def broken_promises(released, current):
    """What has gone, and each argument that an old command or function newly requires."""
    old_callables = {line.removeprefix("name ") for line in released if line.startswith("name ")}
    newly_required = {
        line
        for line in current - released
        if line.startswith("required ") and line.removeprefix("required ").partition("(")[0] in old_callables
    }
    return sorted({line for line in released - current if not line.startswith("required ")} | newly_required)


@pytest.mark.parametrize("release", RELEASES)
def test_names_flags_options_routes_and_migrations_are_all_kept(release):
    released = Record(release, "interface.txt").keep_lines(lambda: interface(*python_of(release)))
    assert broken_promises(released, set(interface(sys.executable))) == []


def test_only_a_loss_or_a_new_demand_breaks_the_promise():
    released = {"name f", "argument f(a) at 0", "required f(a)"}
    assert broken_promises(released, released - {"required f(a)"} | {"name g", "required g(b)"}) == []
    assert broken_promises(released, released | {"required f(b)"}) == ["required f(b)"]
    assert broken_promises(released, {"name f", "argument f(a) at 1"}) == ["argument f(a) at 0"]
