"""The rows as metrics. However much fails, the number of series is bounded."""

from collections import Counter
from collections.abc import Iterator, Sequence

from prometheus_client.core import GaugeMetricFamily, Metric

from dpagent.agent.health.rows import Check, Result, Row

_NAMED_FOR_A_CHECK = 20


def families(rows: Sequence[Row]) -> Iterator[Metric]:
    """`rows` has the worst first."""
    totals = GaugeMetricFamily("dpagent_health_checks", "Rows of health.", labels=["check", "result"])
    counts = Counter((row.check, row.result) for row in rows)
    for check in Check:
        for result in Result:
            totals.add_metric([check, result], counts[check, result])
    faults = GaugeMetricFamily(
        "dpagent_health_fault",
        f"1 for each row that is not ok, up to {_NAMED_FOR_A_CHECK} for a check.",
        labels=["check", "resource", "result"],
    )
    named = Counter[Check]()
    for check, resource, result, _ in rows:
        if result is not Result.OK and named[check] < _NAMED_FOR_A_CHECK:
            named[check] += 1
            faults.add_metric([check, resource, result], 1)
    yield from (totals, faults)
