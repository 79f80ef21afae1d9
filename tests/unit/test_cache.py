import pytest

from dpagent.common.errors import Failure
from dpagent.sources import cache
from tests.unit.models import SMALL, read

FORMAT_1 = """{"format":1,"model":{"version":1,"hosts":{},"ports":{},"security_groups":{},"address_groups":{},
"networks":{"n":{"segments":{"s":{"network_type":"local"}},"subnets":{},"mtu":1400,"admin_state_up":true}}}}"""


def test_saved_model_loads_whole_and_is_not_written_twice(tmp_path):
    path, model = (
        tmp_path / "model.json",
        read(SMALL.replace("  n1:", "  n1:\n    project_id: caf\u00e9 \U0001f600")),
    )
    assert cache.load(path) is None
    cache.save(path, model)
    first = path.stat().st_ino, path.stat().st_mtime_ns
    cache.save(path, model)
    assert (cache.load(path), (path.stat().st_ino, path.stat().st_mtime_ns)) == (model, first)


def test_format_1_opens(tmp_path):
    (tmp_path / "model.json").write_text(FORMAT_1)
    assert cache.load(tmp_path / "model.json").networks["n"].mtu == 1400


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "damaged"),
        ("[]", "damaged"),
        (FORMAT_1.replace("local", "x"), "damaged"),
        ('{"format": 2}', "has format 2"),
    ],
)
def test_damaged_or_newer_file_is_refused(tmp_path, content, complaint):
    (tmp_path / "model.json").write_text(content)
    with pytest.raises(Failure, match=complaint):
        cache.load(tmp_path / "model.json")
