import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpagent.common.state_file import StateFile, UnusableState

RELEASES = Path(__file__).parents[1] / "releases"
RELEASED = sorted([*RELEASES.glob("*/*-state/**/*.json"), *RELEASES.glob("*/*-state/last-good-*")])


@dataclass
class Counts:
    by_vlan: dict[int, int]
    extra: Any = None


@pytest.fixture
def file(tmp_path):
    return StateFile(tmp_path / "saved", Counts, 2)


@given(counts=st.dictionaries(st.integers(), st.integers()), text=st.text(), body=st.none() | st.binary())
def test_what_is_saved_loads_whole(tmp_path_factory, counts, text, body):
    file = StateFile(tmp_path_factory.getbasetemp() / "round-trip", Counts, 2)
    file.save(Counts(counts, text), body, durable=False)
    assert file.load_with_body() == (Counts(counts, text), body or b"")


def test_file_is_private_and_is_not_written_twice(file):
    assert file.load() is None
    file.save(Counts({1: 2}, [math.inf, "\udc80"]))
    first = file.path.stat()
    file.save(file.load())
    assert (file.path.stat().st_ino, first.st_mode & 0o777) == (first.st_ino, 0o600)


def test_failed_save_keeps_the_old_value(file, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    file.save(Counts({1: 2}))
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        file.save(Counts({}))
    assert file.load() == Counts({1: 2})
    assert list(file.path.parent.iterdir()) == [file.path]


def test_older_format_is_upgraded(file):
    file.path.write_text('{"format": 1, "vlans": [7]}')
    upgrades = {1: lambda old: {"by_vlan": dict.fromkeys(old["vlans"], 0)}}
    assert StateFile(file.path, Counts, 2, upgrades).load() == Counts({7: 0})


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_released_file_opens_and_is_saved_with_the_same_content(path, tmp_path):
    line, _, body = path.read_bytes().partition(b"\n")
    head = json.loads(line)
    value, loaded_body = StateFile(path, dict[str, Any], head["format"]).load_with_body()
    StateFile(tmp_path / "copy", dict[str, Any], head["format"]).save(value, loaded_body or None)
    line, _, saved_body = (tmp_path / "copy").read_bytes().partition(b"\n")
    assert (json.loads(line), saved_body) == (head, body)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is damaged"),
        (b"\xff", "is damaged"),
        (b"[" * 100_000, "is damaged"),
        (b"[]", "is damaged: Expected `object`"),
        (b"{}", "names no format"),
        (b'{"format": []}', "is damaged"),
        (b'{"format": 2}', "missing required field `by_vlan`"),
        (b'{"format": 2, "by_vlan": {"1": "x"}}', "Expected `int`, got `str`"),
        (b'{"format": 2, "by_vlan": {}, "crc32": 1}\nbody', "checksum is wrong"),
        (b'{"format": 2, "by_vlan": {}}\nbody', "checksum is wrong"),
        (b'{"format": 3}', "has format 3, and this dpagent reads format 2"),
    ],
    ids=range(11),
)
def test_damaged_or_newer_file_is_refused_with_its_path_and_the_cause(file, content, cause):
    file.path.write_bytes(content)
    with pytest.raises(UnusableState, match=f"{file.path} .*{cause}"):
        file.load()
    assert file.path.read_bytes() == content
