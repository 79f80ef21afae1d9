import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpagent.common.errors import Failure
from dpagent.sources.saved_files import SavedFiles
from tests.unit.models import SMALL, read_model

FORMAT_2 = b"""{"format": 2, "sizes": [11, 66], "crc32": 571804398}
version: 1
networks: {n: {segments: {s: {network_type: local}}, mtu: 1400}}

"""


def test_saved_model_loads_whole_and_is_not_written_twice(tmp_path):
    path = tmp_path / "saved"
    files = [("a", SMALL.encode()), ("b", "address_groups: {g: {}} # caf\u00e9".encode("utf-16"))]
    assert SavedFiles(path).load(read_model) is None
    SavedFiles(path).save(files)
    first = path.stat().st_ino, path.stat().st_mtime_ns
    SavedFiles(path).save(files)
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == first
    assert SavedFiles(path).load(read_model) == read_model(files)


def test_format_2_opens(tmp_path):
    (tmp_path / "saved").write_bytes(FORMAT_2)
    assert SavedFiles(tmp_path / "saved").load(read_model).model.networks["n"].mtu == 1400


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "damaged"),
        (b"[]", "damaged"),
        (FORMAT_2.replace(b"1400", b"1300"), "checksum is wrong"),
        (FORMAT_2.replace(b"11, 66", b"11"), "checksum is wrong"),
        (b'{"format": 4}', "has format 4"),
    ],
)
def test_damaged_or_newer_file_is_refused(tmp_path, content, complaint):
    (tmp_path / "saved").write_bytes(content)
    with pytest.raises(Failure, match=complaint):
        SavedFiles(tmp_path / "saved").load(read_model)


LARGE = b"".join(b"line %d\n" % number for number in range(10_000))


def texts_in(path):
    return SavedFiles(path).load(lambda files: [data for _, data in files])


def save(saved, *texts):
    saved.save([("name", text) for text in texts])


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(st.integers(0, 1), st.integers(0, len(LARGE)), st.integers(0, 40), st.binary(max_size=9))
        | st.sampled_from(["restart", "undo"]),
        max_size=10,
    )
)
def test_any_series_of_edits_loads_as_the_last_version(tmp_path_factory, steps):
    path = tmp_path_factory.mktemp("state") / "saved"
    saved, texts = SavedFiles(path), [LARGE, b"small"]
    for step in ["undo", *steps]:
        if step == "restart":
            saved = SavedFiles(path)
        elif step == "undo":
            texts = [LARGE, b"small"]
        else:
            file, start, length, new = step
            texts[file] = texts[file][:start] + new + texts[file][start + length :]
        save(saved, *texts)
        assert texts_in(path) == texts


def test_small_edits_leave_the_whole_copy_alone_until_they_have_cost_as_much(tmp_path):
    path, changes = tmp_path / "saved", tmp_path / "saved-changes"
    save(saved := SavedFiles(path), LARGE)
    whole = path.read_bytes()
    save(saved, LARGE + b"one")
    save(SavedFiles(path), LARGE + b"one")
    first_changes = changes.read_bytes()
    assert (path.read_bytes(), len(first_changes) < 200) == (whole, True)
    for number in range(6):
        save(saved, LARGE + b"%d" % number)
    assert (path.read_bytes() != whole, changes.exists()) == (True, False)
    changes.write_bytes(first_changes)
    assert texts_in(path) == [LARGE + b"5"]


@pytest.mark.parametrize("name", ["saved", "saved-changes"])
def test_damage_brings_back_no_older_model_and_the_next_save_repairs_it(tmp_path, name):
    save(saved := SavedFiles(tmp_path / "saved"), LARGE)
    save(saved, LARGE + b"one")
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-1])
    with pytest.raises(Failure, match=f"{name} is damaged"):
        texts_in(saved.path)
    save(saved, LARGE + b"two")
    assert texts_in(saved.path) == [LARGE + b"two"]
