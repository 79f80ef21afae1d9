import errno
from pathlib import Path

import pytest

from dpagent.common.errors import Failure
from dpagent.privileged import hybrid, links

PORT, OTHER = "12345678-9a", "87654321-0b"
STOCK = "neutron-openvswi-"


def saved(*host_rules, policy="ACCEPT"):
    lines = ["*raw", f":{STOCK}PREROUTING - [0:0]"]
    lines += [f"-A {STOCK}PREROUTING -i qbr{port} -j CT --zone 4097" for port in (PORT, OTHER)]
    lines += ["COMMIT", "*filter", f":FORWARD {policy} [0:0]", f":{STOCK}FORWARD - [0:0]"]
    for port in (PORT, OTHER):
        chain = f"{STOCK}i{port[:10]}"
        lines += [f":{chain} - [0:0]", f"-A {STOCK}sg-chain -j {chain}", f"-A {chain} -i tap{port} -j DROP"]
    return "\n".join([*lines, f"-A FORWARD -j {STOCK}FORWARD", *host_rules, "COMMIT", ""])


def test_only_neutrons_rules_for_the_port_go_and_jumps_go_before_their_chains():
    assert list(hybrid.commands(saved(f"-A INPUT -i tap{PORT} -j DROP"), {PORT})) == [
        "*raw",
        f"-D {STOCK}PREROUTING -i qbr{PORT} -j CT --zone 4097",
        "COMMIT",
        "*filter",
        f"-D {STOCK}sg-chain -j {STOCK}i12345678-9",
        f"-F {STOCK}i12345678-9",
        f"-X {STOCK}i12345678-9",
        "COMMIT",
    ]
    assert list(hybrid.commands(saved(), {"00000000-00"})) == []


def test_bridged_frames_are_let_past_a_hosts_firewall_once():
    passing = f"-A {STOCK}FORWARD -i qbr+ -o qbr+ -j ACCEPT"
    for firewall in (saved(policy="DROP"), saved("-A FORWARD -j DOCKER-USER")):
        assert list(hybrid.commands(firewall, set())) == ["*filter", passing, "COMMIT"]
    assert list(hybrid.commands(saved(passing, policy="DROP"), set())) == []
    after_a_reboot = list(hybrid.commands("*filter\n:FORWARD DROP [0:0]\nCOMMIT\n", set()))
    assert after_a_reboot[1:-1] == [f"-N {STOCK}FORWARD", f"-I FORWARD -j {STOCK}FORWARD", passing]


def test_refused_sysctl_is_named(monkeypatch):
    def refuse(path, text):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(Path, "write_text", refuse)
    with pytest.raises(Failure, match="/proc/sys/net/ipv4/ip_forward to 7: Read-only"):
        links.sysctl("ipv4/ip_forward", 7)
