"""The mirror on disk."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpagent.common import state_file
from dpagent.common.state_file import UnusableState
from dpagent.sources.neutron.mirror import Mirror
from dpagent.sources.neutron.saved_cloud import SavedCloud
from dpagent.sources.neutron.translate import Translation
from tests.unit.models import ROOT
from tests.unit.neutron import Server, port, push, synced

RELEASED = ROOT / "tests/releases/20a255e/neutron-state/last-good-cloud"


def mirror_of(count):
    ports = (port(number, "there" if number else "here") for number in range(count))
    return synced(Server(*ports, rules=[{"id": "r", "remote_group_id": "web"}]))


def change(mirror, number, revision):
    mirror.take(push(port(number, "there", revision, device_id=f"vm{revision}")))


def test_the_saved_mirror_gives_the_same_model(tmp_path):
    mirror = mirror_of(3)
    SavedCloud(tmp_path).save(mirror.to_save())
    assert Translation(Mirror.from_saved(SavedCloud(tmp_path).load())).model == Translation(mirror).model


def test_format_1_opens_whole_and_is_replaced_at_the_first_change(tmp_path):
    shutil.copy(RELEASED, tmp_path)
    saved, released = SavedCloud(tmp_path), json.loads(RELEASED.read_text())["model"]
    mirror = Mirror.from_saved(saved.load())
    translation = Translation(mirror)
    assert (translation.warnings, translation.has_routers) == ([], True)
    for table in ("ports", "networks", "routers"):
        assert getattr(translation.model, table).keys() == released[table].keys()
    saved.save(mirror.to_save())
    assert saved.path.read_bytes() == RELEASED.read_bytes()

    mirror.tunnel_ips = mirror.tunnel_ips | {f"new{number}": None for number in range(3)}
    saved.save(mirror.to_save())
    assert json.loads(saved.path.read_text())["format"] == 2
    assert SavedCloud(tmp_path).load() == mirror.to_save()


def test_changes_cost_a_small_part_of_writing_everything_each_time(tmp_path, monkeypatch):
    mirror, saved, written = mirror_of(1000), SavedCloud(tmp_path), []
    saved.save(mirror.to_save())
    monkeypatch.setattr(state_file, "replace_file", lambda path, data, **_: written.append(len(data)))
    for number in range(1, 101):
        change(mirror, number, 2)
        saved.save(mirror.to_save())
    assert (len(written), sum(written) < 10 * saved.path.stat().st_size) == (100, True)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.sampled_from(["change", "delete", "restart"]), st.integers(1, 160)), max_size=12)
)
def test_every_save_is_what_a_restart_finds(steps):
    with tempfile.TemporaryDirectory() as folder:
        mirror, saved = mirror_of(150), SavedCloud(Path(folder))
        for revision, (step, number) in enumerate(steps, 2):
            if step == "change":
                change(mirror, number, revision)
            elif step == "delete":
                mirror.take(push({"id": f"p{number}"}, "deleted"))
            else:
                (saved := SavedCloud(Path(folder))).load()
            saved.save(mirror.to_save())
            assert SavedCloud(Path(folder)).load() == mirror.to_save()


def with_changes(folder):
    mirror, saved = mirror_of(150), SavedCloud(folder)
    for revision in (2, 3):
        change(mirror, 1, revision)
        saved.save(mirror.to_save())
    return mirror, folder / "last-good-cloud-changes"


def test_changes_that_a_crash_left_beside_a_newer_copy_are_ignored(tmp_path):
    mirror, changes = with_changes(tmp_path)
    left = changes.read_bytes()
    change(mirror, 1, 4)
    SavedCloud(tmp_path).save(mirror.to_save())
    changes.write_bytes(left)
    assert SavedCloud(tmp_path).load() == mirror.to_save()


def test_the_older_copy_is_not_used_without_its_damaged_changes(tmp_path):
    mirror, changes = with_changes(tmp_path)
    changes.write_bytes(changes.read_bytes()[:-9])
    saved = SavedCloud(tmp_path)
    with pytest.raises(UnusableState, match="changes is damaged"):
        saved.load()
    saved.save(mirror.to_save())
    assert SavedCloud(tmp_path).load() == mirror.to_save()


@pytest.mark.parametrize("name", ["caf\u00e9\n\u2028", "half \ud83d"])
def test_any_name_is_saved(tmp_path, name):
    mirror = synced(Server(port(1, name=name)))
    SavedCloud(tmp_path).save(mirror.to_save())
    assert SavedCloud(tmp_path).load().ports["p1"].name == name


def test_changes_in_format_1_are_read(tmp_path):
    mirror, changes = with_changes(tmp_path)
    fields = json.loads(changes.read_text())
    del fields["removed_rules"]
    changes.write_text(json.dumps(fields | {"format": 1}))
    assert SavedCloud(tmp_path).load() == mirror.to_save()


def test_a_mass_removal_is_not_written_again_with_each_later_change(tmp_path):
    mirror, saved = mirror_of(400), SavedCloud(tmp_path)
    saved.save(mirror.to_save())
    for number in range(100, 400):
        mirror.take(push({"id": f"p{number}"}, "deleted"))
    saved.save(mirror.to_save())
    assert [path.name for path in tmp_path.iterdir()] == ["last-good-cloud"]
