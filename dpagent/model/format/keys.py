"""Every key of a model file. The readers allow no others, and `dpagent schema` prints these."""

from dpagent.model.format.document import VERSION
from dpagent.model.format.shapes import (
    ADDRESS,
    BOOLEAN,
    CIDR,
    ID,
    MAC,
    PREFIX,
    PROTOCOL,
    TEXT,
    Key,
    Keys,
    by_id,
    list_of,
    mapping,
    number,
    one_of,
)
from dpagent.model.resources import HIGHEST_SEGMENTATION_ID, Direction, Ipv6Mode, NetworkType

_PROJECT = Key(TEXT, "Whose it is. Only extensions use this.")

HOST: Keys = {
    "tunnel_ip": Key(ADDRESS, "Its end of the tunnels to other hosts. It must be the host's local_ip."),
}

ROUTE: Keys = {
    "destination": Key(CIDR, "Where the route leads, as a CIDR.", is_required=True),
    "nexthop": Key(ADDRESS, "The router to send through.", is_required=True),
}

SEGMENT: Keys = {
    "network_type": Key(one_of(NetworkType), "What carries its frames between hosts.", is_required=True),
    "physical_network": Key(TEXT, "For flat and vlan: the physnet, as the hosts' bridge_mappings name it."),
    "segmentation_id": Key(
        number(1, max(HIGHEST_SEGMENTATION_ID.values())), "For vlan and tunnels: the VLAN or the tunnel's id."
    ),
}

POOL: Keys = {
    "start": Key(ADDRESS, "The first address to lease.", is_required=True),
    "end": Key(ADDRESS, "The last address to lease.", is_required=True),
}

SUBNET: Keys = {
    "cidr": Key(CIDR, "Its addresses, such as 198.51.100.0/24.", is_required=True),
    "gateway_ip": Key(ADDRESS, "The guests' default route. A router on this subnet takes this address."),
    "segment": Key(ID, "On a routed network: the segment that it is on."),
    "dhcp_servers": Key(
        by_id(ADDRESS), "Each host that runs a DHCP server for it, with the server's address."
    ),
    "dhcp_pools": Key(list_of(mapping(POOL)), "IPv4 addresses for devices that the model does not list."),
    "dns_nameservers": Key(list_of(ADDRESS), "The guests' name servers. The default is the DHCP servers."),
    "host_routes": Key(list_of(mapping(ROUTE)), "Further routes for the guests."),
    "ipv6_address_mode": Key(one_of(Ipv6Mode), "How guests get addresses. The default is dhcpv6-stateful."),
    "address_scope": Key(ID, "A realm of unique addresses. Routers forward between realms only by NAT."),
}

NETWORK: Keys = {
    "segments": Key(
        by_id(mapping(SEGMENT)), "Its broadcast domains, by id. Most have one.", is_required=True
    ),
    "subnets": Key(by_id(mapping(SUBNET)), "Its address ranges, by id."),
    "mtu": Key(number(68, 65535), "The guests' MTU. The default is 1500, less a tunnel's headers."),
    "dns_domain": Key(TEXT, "The domain of the guests' names. The default is the option dns_domain."),
    "project_id": _PROJECT,
    "admin_state_up": Key(BOOLEAN, "If false, all its ports are down."),
    "vlan_transparent": Key(BOOLEAN, "If true, guests may send frames with VLAN tags of their own."),
}

ADDRESS_PAIR: Keys = {
    "ip_address": Key(PREFIX, "An address or a CIDR that the guest may send from.", is_required=True),
    "mac_address": Key(MAC, "The MAC that goes with it. The default is the port's own."),
}

DHCP_OPTION: Keys = {
    "opt_name": Key(TEXT, "The option's number, or dnsmasq's name for it.", is_required=True),
    "opt_value": Key(TEXT, "Its value. An empty one keeps the option from being sent.", is_required=True),
    "ip_version": Key(one_of(["4", "6"]), "6 for an option of DHCPv6. The default is 4."),
}

SUB_PORT: Keys = {
    "port": Key(ID, "The id of a port on the same host.", is_required=True),
    "segmentation_id": Key(
        number(1, HIGHEST_SEGMENTATION_ID[NetworkType.VLAN]), "Its VLAN tag in the guest.", is_required=True
    ),
}

PORT: Keys = {
    "network": Key(ID, "The id of its network.", is_required=True),
    "host": Key(ID, "The host that its guest runs on.", is_required=True),
    "mac_address": Key(MAC, "The guest's MAC. The default is derived from the port's id."),
    "fixed_ips": Key(list_of(ADDRESS), "The guest's addresses, from the network's subnets."),
    "port_security_enabled": Key(BOOLEAN, "If false, the guest may send from any MAC and any address."),
    "security_groups": Key(
        list_of(ID), "The groups whose rules allow its traffic. Without the key, nothing is filtered."
    ),
    "allowed_address_pairs": Key(list_of(mapping(ADDRESS_PAIR)), "Further addresses that the guest may use."),
    "admin_state_up": Key(BOOLEAN, "If false, it passes no traffic."),
    "dns_name": Key(TEXT, "The guest's name in DHCP and DNS."),
    "extra_dhcp_opts": Key(list_of(mapping(DHCP_OPTION)), "Further DHCP options for the guest."),
    "sub_ports": Key(list_of(mapping(SUB_PORT)), "Ports that share its interface, each under a VLAN tag."),
}

RULE: Keys = {
    "direction": Key(
        one_of(Direction), "ingress is towards the guest, and egress from it.", is_required=True
    ),
    "ethertype": Key(one_of(["IPv4", "IPv6"]), "The default is the family of remote_ip_prefix, or both."),
    "protocol": Key(PROTOCOL, "A name or a number. The default is any."),
    "port_range_min": Key(number(0, 65535), "The lowest destination port, or the ICMP type."),
    "port_range_max": Key(
        number(0, 65535), "The highest destination port, by default the lowest. Or the ICMP code."
    ),
    "remote_ip_prefix": Key(PREFIX, "The other end must be in this CIDR."),
    "remote_group": Key(ID, "The other end must be a port of this security group."),
    "remote_address_group": Key(ID, "The other end must be in this address group."),
}

SECURITY_GROUP: Keys = {
    "stateful": Key(BOOLEAN, "If false, replies need rules of their own."),
    "rules": Key(list_of(mapping(RULE)), "What it allows, in any order."),
}

ADDRESS_GROUP: Keys = {"addresses": Key(list_of(PREFIX), "Addresses and CIDRs.")}

GATEWAY: Keys = {
    "network": Key(ID, "The id of the external network.", is_required=True),
    "fixed_ips": Key(list_of(ADDRESS), "The router's addresses there. Required, unless dhcp is true."),
    "enable_snat": Key(BOOLEAN, "If false, guests keep their own addresses on the way out."),
    "dhcp": Key(BOOLEAN, "If true, the provider's DHCP server gives the IPv4 address and the default route."),
    "mac_address": Key(MAC, "With dhcp: the MAC that the provider expects."),
}

ROUTER: Keys = {
    "host": Key(ID, "The host that runs it."),
    "hosts": Key(list_of(ID), "In place of host: the hosts that take turns in running an HA router."),
    "ha_network": Key(ID, "With hosts: the id of a network on which they reach each other."),
    "project_id": _PROJECT,
    "interfaces": Key(list_of(ID), "The ids of its subnets. It takes the gateway_ip of each."),
    "external_gateway": Key(mapping(GATEWAY), "Its way out."),
    "floating_ips": Key(by_id(ID), "External IPv4 addresses, each with the id of the port that it leads to."),
    "routes": Key(list_of(mapping(ROUTE)), "Static routes."),
    "distributed": Key(BOOLEAN, "If true, each host routes for its own guests."),
}

MODEL: Keys = {
    "version": Key(number(VERSION, VERSION), "The format's version. One of a model's files must have it."),
    "hosts": Key(by_id(mapping(HOST)), "The hosts that tunnels connect, by name."),
    "networks": Key(by_id(mapping(NETWORK)), "Networks, by id. One of a model's files must have this key."),
    "ports": Key(by_id(mapping(PORT)), "The guests' places on the networks, by id."),
    "security_groups": Key(by_id(mapping(SECURITY_GROUP)), "Sets of firewall rules for ports, by id."),
    "address_groups": Key(by_id(mapping(ADDRESS_GROUP)), "Sets of addresses for rules to name, by id."),
    "routers": Key(by_id(mapping(ROUTER)), "Routers, by id."),
    "extensions": Key(by_id({}), "The extensions' own sections, by the extension's name."),
}
