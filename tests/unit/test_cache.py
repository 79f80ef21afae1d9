import pytest

from dpagent.common.errors import Failure
from dpagent.sources import cache
from tests.unit.models import SMALL, read_model

FORMAT_2 = b"""{"format": 2, "sizes": [11, 66], "crc32": 571804398}
version: 1
networks: {n: {segments: {s: {network_type: local}}, mtu: 1400}}

"""


def test_saved_model_loads_whole_and_is_not_written_twice(tmp_path):
    path = tmp_path / "saved"
    files = [("a", SMALL.encode()), ("b", "address_groups: {g: {}} # caf\u00e9".encode("utf-16"))]
    assert cache.load(path, read_model) is None
    cache.save(path, files)
    first = path.stat().st_ino, path.stat().st_mtime_ns
    cache.save(path, files)
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == first
    assert cache.load(path, read_model) == read_model(files)


def test_format_2_opens(tmp_path):
    (tmp_path / "saved").write_bytes(FORMAT_2)
    assert cache.load(tmp_path / "saved", read_model).model.networks["n"].mtu == 1400


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "damaged"),
        (b"[]", "damaged"),
        (FORMAT_2.replace(b"1400", b"1300"), "checksum is wrong"),
        (FORMAT_2.replace(b"11, 66", b"11"), "checksum is wrong"),
        (b'{"format": 3}', "has format 3"),
    ],
)
def test_damaged_or_newer_file_is_refused(tmp_path, content, complaint):
    (tmp_path / "saved").write_bytes(content)
    with pytest.raises(Failure, match=complaint):
        cache.load(tmp_path / "saved", read_model)
