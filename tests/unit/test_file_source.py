"""The file source, with real files and inotify."""

import itertools
import os
import threading

import pytest

from dpagent.extensions.registry import model_parser
from dpagent.sources import file
from tests.unit.models import SMALL
from tests.unit.running_source import RunningSource, full_disk

REVOKED = SMALL.replace("\n      - {direction: ingress, protocol: tcp, port_range_min: 22}", " []")


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model.yaml").write_text(SMALL)
    return tmp_path / "model.yaml"


@pytest.fixture
def start(model, request):
    def start(parse=None):
        parse = parse or model_parser(under_neutron=False)
        running = RunningSource(
            lambda *calls: file.FileSource(model, parse, model.with_name("saved"), *calls)
        )
        request.addfinalizer(running.stop)
        return running

    return start


@pytest.mark.parametrize("gets_room", [True, False])
def test_a_rule_revoked_on_a_full_disk_stays_revoked_beside_a_broken_model(
    model, start, monkeypatch, gets_room
):
    running = start()
    running.until_content()
    with full_disk(monkeypatch):
        model.write_text(REVOKED)
        running.until_warned("No space left on device")
        if not gets_room:
            running.stop()
    if gets_room:
        running.until_content()
        running.stop()

    model.write_text("{ broken")
    running = start()
    running.until(lambda source: source.is_idle and source.error)
    if gets_room:
        assert running.store.security_groups["web"].rules == frozenset()
    else:
        running.until_warned("a newer model could not be saved")
        assert not running.source.has_model


@pytest.mark.parametrize("text", [SMALL, "{ broken"])
def test_a_model_that_is_rewritten_during_every_parse_is_applied_or_refused(model, start, text):
    parse, versions = model_parser(under_neutron=False), itertools.count()
    is_over = threading.Event()

    def overtaken(files):
        if not is_over.is_set():
            model.write_text(f"{text}\n# {next(versions)}\n")
        return parse(files)

    model.write_text(text)
    running = start(overtaken)
    running.until(lambda source: source.has_model if text == SMALL else source.error)
    is_over.set()


def test_a_model_that_stays_half_written_ages_and_warns(model, start, monkeypatch):
    monkeypatch.setattr(file, "_SECONDS_UNTIL_OVERDUE", 0.2)
    running = start()
    running.until_content()
    with model.open("w") as writer:
        writer.write(REVOKED[:50])
        writer.flush()
        running.until_warned("still being written")
        assert running.ask(lambda source: source.age_seconds) > 0
        writer.write(REVOKED[50:])
    running.until_content()
    assert (running.source.age_seconds, running.store.security_groups["web"].rules) == (0, frozenset())


def test_a_model_may_come_through_a_pipe(model, start):
    reading, writing = os.pipe()
    os.write(writing, SMALL.encode())
    os.close(writing)
    model.unlink()
    model.symlink_to(f"/proc/self/fd/{reading}")
    running = start()
    running.until(lambda source: source.has_model)
    os.close(reading)
    assert "a" in running.store.ports
