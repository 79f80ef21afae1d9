import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "dpagent", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("dpagent")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the randomised tests with many more cases")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped:
        report.outcome = "failed"
        report.longrepr = f"a skipped test is a failure: {report.longrepr}"
    return report
