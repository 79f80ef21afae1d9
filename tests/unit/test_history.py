import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpagent.agent.history import facts, journal, selection
from dpagent.agent.history.journal import Event, Subject
from dpagent.cli.history import line


def entry(number, kind=Subject.PORT, detail="x"):
    return journal.entry(number, kind, "p", Event.STATE, detail)


def append(folder, *entries):
    journal.append(folder, journal.journal_of(entries[0]), entries)


def test_the_oldest_entries_of_a_kind_make_room_and_no_others(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "MOST_BYTES", 2000)
    append(tmp_path, entry(0, Subject.HOST))
    for number in range(1, 500):
        append(tmp_path, entry(number))
    append(tmp_path, *map(entry, range(500, 1000)))
    outage, *times = (each.time for each in journal.read(tmp_path))
    assert (outage, times[-1], sorted(times)) == (0, 999, times)
    assert max(path.stat().st_size for path in (tmp_path / "history").iterdir()) <= 2000


@pytest.mark.parametrize("damage", [b'{"format":1,"ti', b"\0\xff\n", b'{"format":2,"time":"later"}\n'])
def test_a_damaged_or_later_line_costs_only_itself(tmp_path, damage):
    append(tmp_path, entry(1))
    with (tmp_path / "history" / "ports.jsonl").open("ab") as file:
        file.write(damage)
    append(tmp_path, entry(2))
    assert list(journal.read(tmp_path)) == [entry(1), entry(2)]


def test_the_first_format_is_read(tmp_path):
    (tmp_path / "history").mkdir()
    (tmp_path / "history" / "ports.old.jsonl").write_text(
        '{"format":1,"time":1.5,"kind":"port","id":"p","event":"state","detail":"x"}\n'
    )
    assert list(journal.read(tmp_path)) == [entry(1.5)]


@given(st.lists(st.frozensets(st.text(max_size=3), max_size=4), min_size=1, max_size=5))
def test_a_digest_kept_up_by_changes_is_that_of_the_whole(versions):
    known = None
    for version in versions:
        known, _, _ = facts.compare(known, version)
    assert facts.compare(facts.Known(known.digest), versions[-1])[1] is None
    assert facts.compare(facts.Known(known.digest), versions[-1] | {"one more"})[1] is Event.CHANGED


@given(st.text())
def test_an_entry_is_one_printable_line(text):
    [shown] = selection.report([entry(1, detail=text)], None, None)["history"]
    assert line(shown | {"name": text}).isprintable()
