import json
import socket
import sys

from tests.functional.base import Scenario

ZONES = """
table inet zones {
    chain out {
        type filter hook output priority raw;
        udp dport 1000-1999 ct zone set 7
        udp dport 2000-2999 ct zone set 40000
        ct state new counter
    }
}
"""
COUNT = """
import json
from dpagent.privileged import context, zones
context.cfg.CONF([])
context.start_helper("", [])
print(json.dumps(zones.connections_by_zone()))
"""


class TestCounting(Scenario):
    def test_the_helper_counts_the_kernels_connections_of_both_families_by_zone(self):
        host = self.create_host()
        host.run("nft", "--file", "-", feed=ZONES)
        for family, target in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
            with host.open_socket(family, socket.SOCK_DGRAM) as sender:
                for port in range(1500, 2003):
                    sender.sendto(b"", (target, port))
        counts = dict(json.loads(host.run(sys.executable, "-c", COUNT)))
        assert (counts[7], counts[40000]) == (1000, 6)
