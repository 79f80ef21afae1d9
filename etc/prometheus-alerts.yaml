# Alert rules for dpagent. Name this file under `rule_files`, and scrape the agents in a job called dpagent.
groups:
  - name: dpagent
    rules:
      - alert: DpagentDown
        expr: up{job="dpagent"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The agent on {{ $labels.instance }} does not answer"
          description: Traffic goes on, but no change is applied. See `systemctl status dpagent`.

      - alert: DpagentHostNetworkFault
        expr: dpagent_health_fault{check=~"physnet|gateway", result="failed"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }}: the {{ $labels.check }} check of {{ $labels.resource }} fails"
          description: "`dpagent status` on that host gives the cause and a remedy."

      - alert: DpagentSwitchOrUnderlayDown
        expr: dpagent_health_checks{check=~"switch|underlay", result="failed"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }}: its {{ $labels.check }} is down"
          description: "`dpagent status` on that host gives the cause and a remedy."

      # One alert for the faulty host, however many others see it.
      - alert: DpagentPeerUnreachable
        expr: count by (resource) (dpagent_health_fault{check="peer"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} hosts can't reach host {{ $labels.resource }}"
          description: If only one host says so, and it says so of many, the fault is that host's own.

      - alert: DpagentFabricMtuTooSmall
        expr: count by (resource) (dpagent_health_fault{check="mtu"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Full-size packets from {{ $value }} hosts don't reach host {{ $labels.resource }}"
          description: Pings pass and large transfers hang. Raise the fabric's MTU, or lower the networks'.

      - alert: DpagentNoDhcp
        expr: count by (resource) (dpagent_health_fault{check=~"dhcp|dnsmasq"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Segment {{ $labels.resource }} lacks a working DHCP server"
          description: New guests may get no address. `dpagent status` on a host of the segment says why.

      # A guest with a wrong MAC may be silent between its tries.
      - alert: DpagentGuestCutOff
        expr: max without (result) (max_over_time(dpagent_health_fault{check=~"tap|mac"}[3m])) == 1
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }}: the {{ $labels.check }} check of port {{ $labels.resource }} fails"
          description: The cause is most likely inside the guest.

      - alert: DpagentHealthWarning
        expr: dpagent_health_checks{check=~"underlay|physnet|gateway|checks", result="warning"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has a warning of the kind {{ $labels.check }}"
          description: A bond or a standby has lost its spare path, or something can't be checked.

      - alert: DpagentNotConverged
        expr: dpagent_converged == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has had work pending for 10 minutes"
          description: "`dpagent status` lists what is in the way."

      - alert: DpagentSourceOffline
        expr: dpagent_source_connected == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} can't reach the source of its model"
          description: It runs on its saved copy, and no new port works. Check the broker and neutron-server.

      - alert: DpagentModelRefused
        expr: dpagent_source_refused == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses the newest model"
          description: It runs on the last good one. `dpagent status` names the mistake.

      - alert: DpagentPortsInError
        expr: dpagent_ports{state=~"error|unserved"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value }} ports in the state {{ $labels.state }}"
          description: "`dpagent status` gives each one's reason."

      - alert: DpagentRoutersInError
        expr: dpagent_routers{state=~"error|unserved"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value }} routers in the state {{ $labels.state }}"
          description: "`dpagent status` gives each one's reason."

      - alert: DpagentHaRouterWithoutOneMaster
        expr: sum by (router) (dpagent_router_ha_state{ha_state="active"}) != 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Router {{ $labels.router }} has {{ $value }} masters"
          description: Check the HA network between its hosts, and that Prometheus scrapes all of them.

      - alert: DpagentExtensionFailing
        expr: dpagent_extension_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }}: extension {{ $labels.extension }} fails"
          description: "`dpagent status` gives the reason."

      - alert: DpagentDaemonKeepsEnding
        expr: increase(dpagent_daemon_restarts_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }}: {{ $labels.daemon }} keeps ending"
          description: The agent starts it again each time. See the system's log.

      - alert: DpagentFlowsKeepChanging
        expr: increase(dpagent_repairs_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }}: the flows of {{ $labels.bridge }} keep being changed or lost"
          description: Another program edits them, or ovs-vswitchd keeps restarting.
