"""Reading a host's health, and breaking the lab's wires."""

import json

from dpagent.lab.waiting import wait_for


def health(host):
    rows = host.agent.status()["health"]
    found = {(row["check"], row["resource"]): row for row in rows}
    assert len(found) == len(rows)
    assert all(list(row) == ["check", "resource", "result", "reason"] and row["reason"] for row in rows)
    return found


def faults(host):
    return {key: row for key, row in health(host).items() if row["result"] != "ok"}


def await_health(host, *keys):
    """Until these rows are there, and all rows are ok."""
    seen = {}

    def is_well():
        seen.clear()
        seen.update(health(host))
        return set(keys) <= seen.keys() and all(row["result"] == "ok" for row in seen.values())

    try:
        wait_for(f"{host.name} to be well", is_well, 90, 0.5)
    finally:
        print(host.name, *seen.values(), sep="\n")
    return seen


def await_faults(host, *keys):
    """The first sight of each. No other may show."""
    seen = {}

    def all_have_shown():
        seen.update(faults(host) | seen)
        return set(keys) <= seen.keys()

    try:
        wait_for(f"the faults of {host.name}", all_have_shown, 90, 0.5)
    finally:
        print(host.name, *seen.values(), sep="\n")
    assert seen.keys() == set(keys)
    return seen


def alarms(host):
    """All that the host has ever shown as a fault."""
    lines = host.agent.log().splitlines()
    return [line.partition("health: ")[2] for line in lines if "health: " in line and "no longer" not in line]


def set_switch_port(lab, host, nic, setting):
    """Change the far end of a NIC's cable."""
    index = json.loads(host.run("ip", "-json", "link", "show", nic))[0]["link_index"]
    ends = json.loads(lab._cabinet.run("ip", "-json", "link"))
    [name] = (each["ifname"] for each in ends if each["ifindex"] == index)
    lab._cabinet.ip(f"link set {name} {setting}")
