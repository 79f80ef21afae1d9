"""The pure parts of `trace`: reading the switch's answer, and the command for the next host."""

import shlex
from ipaddress import ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpagent.agent.explain.trace.frame import MOST_ROUTERS, Arrival, Frame
from dpagent.agent.explain.trace.question import Question
from dpagent.cli import trace as cli
from dpagent.cli.parser import make_parser
from dpagent.common.errors import BadInput, Failure
from dpagent.ovs.trace import parse

A, B, ROUTING = "02:00:00:00:00:0a", "02:00:00:00:00:0b", "0e:da:00:00:00:01"
FLOW = f"Flow: tcp,in_port=4,dl_src={A},dl_dst={B},nw_src=192.0.2.1,nw_dst=192.0.2.2,tp_src=9,tp_dst=22"
PARSER = make_parser()
macs = st.sampled_from([A, B, ROUTING])


def test_what_a_clone_or_another_bridge_changes_stays_there():
    _, exits = parse(f"""{FLOW}

bridge("br-int")
----------------
41. priority 0, cookie 0x1
    clone(set_field:{ROUTING}->eth_src,resubmit(,50))
    set_field:{ROUTING}->eth_src
    resubmit(,50)
    50. priority 200, cookie 0x2
            push_vlan:0x8100
            set_field:4103->vlan_vid
            output:2

        bridge("br-tun")
        ----------------
        83. priority 32768, cookie 0x3
            pop_vlan
            set_field:0x5->tun_id
            load:0xc0000203->NXM_NX_TUN_IPV4_DST[]
            resubmit(,23)
        23. reg2=0x8/0x18,tun_dst=192.0.2.3, priority 200, cookie 0x4
            output:NXM_NX_REG1[0..15]
             -> output port is 3
    output:9
     >> Nonexistent output port
    output:7
""")
    assert [(each.bridge, each.ofport, each.macs[0], each.tag, each.tunnel_id) for each in exits] == [
        ("br-int", 2, ROUTING, 7, 0),
        ("br-tun", 3, ROUTING, None, 5),
        ("br-int", 7, A, None, 0),
    ]
    assert exits[1].peer == ip_address("192.0.2.3")


def test_a_packet_resumes_on_the_bridge_where_it_went_to_conntrack():
    hits, exits = parse(f"""{FLOW}

bridge("br-tun")
----------------
11. priority 200, cookie 0x1
    output:1

bridge("br-int")
----------------
61. priority 200, cookie 0x2
    resubmit(,83)
    83. reg0=0x2, priority 0
            drop
    ct(table=62,zone=NXM_NX_REG1[0..15])
    drop
     -> A clone of the packet is forked to recirculate. The forked pipeline will be resumed at table 62.

{FLOW}

bridge("br-tun")
----------------
    thaw
        Resuming from table 62
62. priority 100, cookie 0x3
    output:4
""")
    assert [(hit.bridge, hit.table) for hit in hits] == [("br-tun", 11), ("br-int", 61), ("br-int", 62)]
    assert (exits[-1].bridge, exits[-1].ofport) == ("br-int", 4)


def run_command(monkeypatch, command, reply):
    """Returns the request that the command makes."""
    requests = []
    monkeypatch.setattr(cli, "ask", lambda _, **request: requests.append(request) or reply)
    cli.main(PARSER.parse_args([*shlex.split(command)[1:], "--json"]))
    return requests[0]


@given(st.data(), st.sampled_from([4, 6]), st.sampled_from(["tcp", "udp", "icmp"]))
def test_the_next_host_reads_the_very_frame_that_was_handed_over(data, version, protocol):
    addresses, ports = st.ip_addresses(v=version), st.sampled_from([1, 67, 68, 546, 547, 50_000, 65_535])
    first = Question(
        "a",
        "b",
        protocol,
        data.draw(ports),
        via=data.draw(st.none() | st.text(min_size=1).filter("--".__ne__)),
    )
    first = first._replace(source_port=data.draw(st.none() | ports))
    frame = Frame(
        first.packet(data.draw(addresses), data.draw(addresses)),
        "segment-1",
        data.draw(addresses),
        data.draw(macs),
        data.draw(st.none() | macs),
        peer=data.draw(st.none() | st.just(ip_address("2001:db8::1"))),
        routers_passed=data.draw(st.integers(0, MOST_ROUTERS)),
        tried=data.draw(st.lists(st.text(min_size=1)).map(tuple)),
    )
    with pytest.MonkeyPatch.context() as patch:
        request = run_command(patch, first.carrying_on(frame).command(), {"verdict": "unknown", "next": None})
    second = Question.read(request)
    assert second.arrival.frame(second.packet(ip_address(second.sender), ip_address(second.to))) == frame
    assert second.via == first.via


@given(st.lists(st.tuples(st.sampled_from([*Arrival._fields, ""]), st.text() | macs)))
def test_any_other_arrival_is_read_or_refused(pairs):
    try:
        arrival = Arrival.parse(",".join(map("=".join, pairs)))
    except BadInput as error:
        assert "--arriving" in str(error)
    else:
        assert arrival != Arrival()


def test_only_configuration_below_etc_is_named_again(monkeypatch):
    reply = {"verdict": "unknown", "next": {"host": "h2", "command": "dpagent trace"}}
    files = "--config-file '/etc/my agent.conf' --config-file /tmp/h1.conf --config-dir /etc/d"
    run_command(monkeypatch, f"dpagent trace --from a --to b {files}", reply)
    assert reply["next"]["command"] == "dpagent trace '--config-file=/etc/my agent.conf' --config-dir=/etc/d"


def test_an_older_agent_is_not_believed_when_it_ignores_a_flag(monkeypatch):
    run_command(monkeypatch, "dpagent trace --from a --to b", {"verdict": "forwarded"})
    with pytest.raises(Failure, match="older than this command"):
        run_command(monkeypatch, "dpagent trace --from a --to b --source 192.0.2.1", {"verdict": "forwarded"})
