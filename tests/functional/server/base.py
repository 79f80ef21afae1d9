"""Scenarios under a real neutron-server that has the plugin, beside a real Placement."""

import re

from dpagent.lab.waiting import wait_for
from tests.functional.neutron.routed import RoutedScenario
from tests.lab import simulated

_OUR_FAULT = re.compile(r"ERROR dpagent|Error during notification for dpagent|HTTP/1.1 500")


class PluginScenario(RoutedScenario):
    def check_logs(self):
        super().check_logs()
        faults = []
        for service in self.cloud.processes.keys() & {"api", "second-api", "rpc", "periodic"}:
            log = self.cloud.log(service)
            (self.cloud.folder / f"{service}.log").write_text("")
            if fault := _OUR_FAULT.search(log):
                faults.append(log[max(fault.start() - 6000, 0) : fault.end() + 6000])
        assert not faults, faults[0]

    def delete_everything(self):
        super().delete_everything()
        for site in self.cloud.api("GET", "/edge-sites")["edge_sites"]:
            self.cloud.api("DELETE", f"/edge-sites/{site['id']}")

    def simulate(self, **physnets_by_host):
        """Hosts with an L2 and a DHCP agent each, and no dataplane."""
        agents = (
            agent
            for host, physnets in physnets_by_host.items()
            for agent in (simulated.l2_agent(host, *physnets), simulated.dhcp_agent(host))
        )
        simulated.report(self.cloud, agents)

    def agent_id(self, host, kind="DHCP agent"):
        [agent] = self.neutron.agents(host=host, agent_type=kind)
        return agent.id

    def hosts_of(self, segment):
        agents = self.cloud.api("GET", f"/segments/{segment}/dhcp-agents")["agents"]
        return sorted(agent["host"] for agent in agents)

    def hosts_of_network(self, network):
        return sorted(agent.host for agent in self.neutron.network_hosting_dhcp_agents(network))

    def add_to(self, host, segment):
        path = f"/agents/{self.agent_id(host)}/dhcp-segments"
        return self.cloud.neutron("POST", path, {"segment_id": segment}).status

    def remove_from(self, host, segment):
        return self.cloud.neutron("DELETE", f"/agents/{self.agent_id(host)}/dhcp-segments/{segment}").status

    def await_rounds(self, count):
        """Return once so many periodic rounds have run from start to end. Each mends a mapping first."""
        mapped = "select count(*) from segmenthostmappings"
        total = self.cloud.sql(mapped)
        assert int(total)
        for _ in range(count + 1):
            self.cloud.sql("delete from segmenthostmappings limit 1")
            wait_for("a periodic round", lambda: self.cloud.sql(mapped) == total, 60, 0.2)
