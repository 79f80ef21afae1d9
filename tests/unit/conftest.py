import pytest
from hypothesis import given, settings

from dpagent.model.format import rereader


@pytest.fixture
def fuzz(request):
    def run(strategy, check):
        settings(max_examples=10_000 if request.config.getoption("long") else 150)(given(strategy)(check))()

    return run


@pytest.fixture(autouse=True)
def _no_bug_hides_behind_a_whole_reading(monkeypatch):
    monkeypatch.setattr(rereader.LOG, "exception", pytest.fail)
