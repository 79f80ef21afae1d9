"""What a guest can observe of its DHCP server, its DNS server and its router, as comparable values."""

import re
import socket

from scapy.layers.dhcp import BOOTP
from scapy.layers.dhcp6 import (
    USER_CLASS_DATA,
    DHCP6_InfoRequest,
    DHCP6_Solicit,
    DHCP6OptOptReq,
    DHCP6OptUserClass,
)
from scapy.layers.dns import DNS, DNSQR
from scapy.layers.inet import ICMP, IP, TCP, UDP, IPOption_NOP, fragment
from scapy.layers.inet6 import ICMPv6ND_RA, ICMPv6ND_RS, IPv6
from scapy.layers.l2 import ARP, Ether

from dpagent.lab.waiting import wait_for
from tests.functional.dhcp_clients import ask6, client6, link_local, message, raw_options, replies
from tests.functional.frames import BROADCAST, Tap

_SERVER_DUID, _ROUTE = 2, 24
_MARKER_PORT, _SHOWN_PORT = 7, 10
_METADATA_ROUTE = re.compile(rb"\x20(?:\xa9\xfe\xa9\xfe|\xc0\x00\x02\xfe)....", re.DOTALL)


def _split(data, head):
    """Options whose length follows their type. `head` gives an option's type, header size and whole size."""
    while data:
        kind, start, end = head(data)
        yield kind, data[start:end]
        data = data[end:]


def offer(guest, asked, *extra):
    request = message(guest, "discover", ("param_req_list", list(asked)), *extra)
    with Tap(guest) as tap:

        def answer():
            return [each for each in replies(tap.frames()) if each.xid == request.xid] or tap.send(request)

        [reply, *_] = wait_for("an offer", answer, 120, 0.5)
    header = reply[BOOTP]
    options = {f"option {code}": value for code, value in raw_options(reply).items()}
    for name in {"option 121", "option 249"} & options.keys():
        # Neutron's agent has a fixed metadata address, and puts its route in another place.
        options[f"{name}, metadata"] = [route[-4:] for route in _METADATA_ROUTE.findall(options[name])]
        options[name] = _METADATA_ROUTE.sub(b"", options[name])
    return options | {"header": (header.yiaddr, header.siaddr, header.file, header.sname), "to": reply.dst}


def offer6(guest, asked, *, is_stateful=True, is_ipxe=False):
    body = client6(DHCP6_Solicit, "01") if is_stateful else DHCP6_InfoRequest(trid=len(asked))
    body /= DHCP6OptOptReq(reqopts=list(asked))
    if is_ipxe:
        body /= DHCP6OptUserClass(userclassdata=[USER_CLASS_DATA(data=b"iPXE")])
    data = bytes(ask6(guest, body)[UDP].payload)[4:]
    options = _split(data, lambda rest: (int.from_bytes(rest[:2]), 4, 4 + int.from_bytes(rest[2:4])))
    return {f"option {code}": value for code, value in options if code != _SERVER_DUID}


def answers(guest, server, questions):
    found = {}
    with guest.open_socket(socket.AF_INET, socket.SOCK_DGRAM) as client:
        client.settimeout(20)
        for label, (name, kind) in questions.items():
            client.sendto(bytes(DNS(qd=DNSQR(qname=name, qtype=kind))), (server, 53))
            reply = DNS(client.recv(1500))
            found[label] = reply.rcode, sorted((str(each.rdata), each.ttl) for each in reply.an)
    return found


def advert(guest):
    asking = Ether(src=guest.mac, dst="33:33:00:00:00:02") / IPv6(src=link_local(guest), dst="ff02::2")
    with Tap(guest) as tap:

        def answer():
            return [each for each in tap.frames() if ICMPv6ND_RA in each] or tap.send(asking / ICMPv6ND_RS())

        reply = wait_for("an advertisement", answer, 120, 1)[0][ICMPv6ND_RA]
    found = {
        name: getattr(reply, name) for name in ("chlim", "M", "O", "prf", "routerlifetime", "reachabletime")
    }
    for kind, value in _split(bytes(reply)[16:], lambda rest: (rest[0], 2, rest[1] * 8)):
        # A route leads to metadata, whose address Neutron's agent does not let the lab choose.
        value = value[:-4] if kind == _ROUTE else value
        found[f"option {kind}"] = sorted([*found.get(f"option {kind}", []), value.hex()])
    return found


def _summary(frame):
    if ARP in frame:
        return "ARP", frame[ARP].op, frame[ARP].psrc
    packet = frame[IP]
    detail = (packet.payload.type, packet.payload.code) if packet.proto == 1 and not packet.frag else ()
    if UDP in packet and packet.dport == _SHOWN_PORT:
        detail = (packet.sport,)
    flags = str(packet[TCP].flags) if packet.proto == 6 else ""
    return packet.src, packet.dst, packet.proto, packet.ttl, packet.tos, packet.len, flags, *detail


def _until_the_marker(tap):
    seen = []
    wait_for(
        "the marker", lambda: seen.extend(tap.frames()) or any(b"marker" in bytes(each) for each in seen)
    )
    return [each for each in seen if b"marker" not in bytes(each)]


def routing(guest, world, macs, addresses):
    """What becomes of odd but honest packets. `macs` are the router's, inside and outside."""
    inner, outer, floating, neighbour = addresses
    out, back = Ether(src=guest.mac, dst=macs[0]), Ether(src=world.mac, dst=macs[1])

    def outward(**fields):
        return out / IP(**{"src": guest.address, "dst": world.address} | fields)

    def inward(**fields):
        return back / IP(**{"src": world.address, "dst": floating} | fields)

    opened = [(guest, outward() / TCP(sport=41, dport=9, flags="A", seq=1000, ack=1))]
    cases = {
        "a ping to the gateway": [(guest, outward(dst=inner) / ICMP())],
        "a ping to the outer address": [(guest, outward(dst=outer) / ICMP())],
        "a ping to its own floating IP": [(guest, outward(dst=floating) / ICMP(id=1))],
        "a broadcast ping": [
            (
                guest,
                Ether(src=guest.mac, dst=BROADCAST) / IP(src=guest.address, dst="255.255.255.255") / ICMP(),
            )
        ],
        "a closed port of the gateway": [(guest, outward(dst=inner) / TCP(dport=81))],
        "port 9697 from outside": [(world, inward(dst=outer) / TCP(dport=9697))],
        "the last hop": [(guest, outward(ttl=1) / UDP(sport=1, dport=9))],
        "the last hop from outside": [(world, inward(ttl=1) / UDP(sport=2, dport=9))],
        "the source port under a floating IP": [(guest, outward() / UDP(sport=8, dport=_SHOWN_PORT))],
        "a DSCP mark": [(guest, outward(tos=0xB8) / UDP(sport=3, dport=9))],
        "IP options": [(guest, outward(options=[IPOption_NOP()] * 4) / UDP(sport=4, dport=9))],
        "fragments out of order": [
            (guest, each)
            for each in reversed(fragment(outward(id=9) / UDP(sport=5, dport=9) / bytes(2000), 800))
        ],
        "too big for the guest": [(world, inward(flags="DF") / UDP(sport=6, dport=9) / bytes(1470))],
        "an unknown protocol": [(guest, outward(proto=253) / bytes(8))],
        "a connection that it never saw open": opened,
        "a segment far beyond the window": [
            (world, inward() / TCP(sport=9, dport=42, flags="S", seq=0, window=100)),
            (guest, outward() / TCP(sport=42, dport=9, flags="SA", seq=0, ack=1, window=100)),
            (world, inward() / TCP(sport=9, dport=42, flags="A", seq=1, ack=1, window=100)),
            (guest, outward() / TCP(sport=42, dport=9, flags="PA", seq=10**6, ack=1, window=100) / b"x"),
        ],
        "a reset of nothing": [(guest, outward() / TCP(sport=43, dport=9, flags="R"))],
        "a packet for its own link": [(guest, outward(dst=neighbour) / UDP(sport=7, dport=9))],
        "ARP for the outer address": [
            (
                guest,
                Ether(src=guest.mac, dst=BROADCAST) / ARP(hwsrc=guest.mac, psrc=guest.address, pdst=outer),
            )
        ],
    }
    with Tap(guest) as near, Tap(world) as far:
        taps = {guest: near, world: far}

        def outcome(sender, frame):
            """The path keeps its order, so two markers come after all that the frame causes."""
            taps[sender].send(frame)
            got = []
            for start, marker, end in ((near, outward(), far), (far, inward(), near)):
                start.send(marker / UDP(sport=_MARKER_PORT, dport=_MARKER_PORT) / b"marker")
                got += [each for each in _until_the_marker(end) if each.src in macs]
            return sorted(str(_summary(each)) for each in got if IP in each or (ARP in each and each.op == 2))

        return {name: [outcome(*step) for step in steps] for name, steps in cases.items()}


def sysctls(host, namespace):
    """Those of the namespace itself, and of no single device."""
    listing = host.attempt("ip", "netns", "exec", namespace, "sysctl", "--all", "--pattern", "^net").stdout
    skipped = re.compile(r"\.(lo|eth0|tap.*|ns-.*|q[rg]-.*)\.|_count$|secret|_key$")
    pairs = (line.partition(" = ")[::2] for line in listing.splitlines())
    return {name: value for name, value in pairs if not skipped.search(name)}


def dnsmasq_settings(host, name):
    """Each option of the command line whose files are named after `name`, without its paths and tags."""
    [line, *_] = (
        each
        for each in host.run("ps", "-eo", "args", "-ww").splitlines()
        if re.match(rf"\S*dnsmasq .*{name}", each)
    )
    found = {}
    for word in line.split()[1:]:
        option, _, value = word.partition("=")
        value = "a file" if value.startswith("/") else re.sub(r"^set:(subnet|net)-[^,]*,", "", value)
        found[option] = sorted([*found.get(option, []), value])
    return found
