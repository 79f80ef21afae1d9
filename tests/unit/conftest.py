import pytest
from hypothesis import given, settings


@pytest.fixture
def fuzz(request):
    def run(strategy, check):
        settings(max_examples=10_000 if request.config.getoption("long") else 150)(given(strategy)(check))()

    return run
