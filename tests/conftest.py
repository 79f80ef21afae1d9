import signal

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.functional.faults")

# A shell's background job ignores SIGINT, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "dpagent", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("dpagent")


def pytest_addoption(parser):
    parser.addoption(
        "--long", action="store_true", help="run the tests marked long, and many more random cases"
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("long"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped:
        report.outcome = "failed"
        report.longrepr = f"a skipped test is a failure: {report.longrepr}"
    return report
