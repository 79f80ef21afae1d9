"""What the health checks cost an idle agent."""

from collections.abc import Iterator

from benchmarks.figure import Figure
from benchmarks.rig import idle_percent, rig
from benchmarks.workload import LOCAL_IP, Workload
from dpagent.lab.waiting import wait_for

_SECONDS = 30


def health() -> Iterator[Figure]:
    for peers in (0, 20, 1000):
        workload = Workload()
        workload.model["networks"]["n0"]["subnets"]["far"] = {"cidr": "198.19.128.0/20"}
        for number in range(peers):
            third, fourth = divmod(number, 250)
            workload.model["hosts"][f"peer{number}"] = {"tunnel_ip": f"198.19.{64 + third}.{1 + fourth}"}
            workload.add_port(
                f"far{number}", "n0", f"198.19.{128 + third}.{1 + fourth}", "g0", f"peer{number}"
            )
        with rig(workload) as bench:
            # The host's own kernel answers for all of them.
            bench.host.ip(f"address add {LOCAL_IP}/32 dev lo", "route add local 198.19.64.0/20 dev lo")
            bench.start()

            def has_all_rows(expected: int = peers) -> bool:
                rows = bench.agent.status()["health"]
                assert all(row["result"] == "ok" for row in rows)
                return bool(rows) and sum(row["check"] == "mtu" for row in rows) == expected

            wait_for("the first round", has_all_rows, 300, 2)
            percent = idle_percent(bench.agent.processes(), _SECONDS)
            assert has_all_rows()
            yield Figure(f"W500 with {peers:,} peers to probe: idle CPU", [percent], "%", 0.5)
