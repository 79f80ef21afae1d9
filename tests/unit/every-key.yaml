# A valid model that uses every key of the core, and each way in which an extension nests its own.
version: 1
hosts:
  h1: {tunnel_ip: 192.0.2.1}
  h2: {tunnel_ip: 192.0.2.2}
networks:
  inside:
    mtu: 1400
    dns_domain: shop.example
    project_id: shop
    admin_state_up: true
    vlan_transparent: false
    segments:
      inside: {network_type: vxlan, segmentation_id: 1}
    subnets:
      inside-v4:
        cidr: 198.51.100.0/24
        gateway_ip: 198.51.100.1
        dhcp_servers: {h1: 198.51.100.2, h2: 198.51.100.3}
        dns_nameservers: [198.51.100.2, 198.51.100.3]
        host_routes: [{destination: 198.18.0.0/15, nexthop: 198.51.100.4}]
        address_scope: site
      inside-v6: {cidr: "2001:db8::/64", ipv6_address_mode: slaac}
  outside:
    segments:
      outside: {network_type: flat, physical_network: wan}
    subnets:
      outside-v4:
        cidr: 203.0.113.0/24
        segment: outside
        dhcp_servers: {h1: 203.0.113.3}
        dhcp_pools: [{start: 203.0.113.100, end: 203.0.113.199}]
  uplink:
    segments:
      uplink: {network_type: vlan, physical_network: wan, segmentation_id: 7}
address_groups:
  admins: {addresses: [203.0.113.0/24, "2001:db8:1::/48"]}
security_groups:
  web:
    stateful: true
    rules:
      - {direction: ingress, ethertype: IPv4, protocol: tcp, port_range_min: 80, port_range_max: 81}
      - {direction: ingress, remote_ip_prefix: 192.0.2.0/24}
      - {direction: ingress, remote_group: web}
      - {direction: egress, remote_address_group: admins}
  other: {}
ports:
  a:
    network: inside
    host: h1
    mac_address: "02:00:00:00:00:01"
    fixed_ips: [198.51.100.11]
    port_security_enabled: true
    security_groups: [web, other]
    allowed_address_pairs: [{ip_address: 198.51.100.10, mac_address: "02:00:00:00:00:02"}]
    admin_state_up: true
    dns_name: a
    extra_dhcp_opts: [{opt_name: bootfile-name, opt_value: pxelinux.0, ip_version: 4}]
    sub_ports: [{port: b, segmentation_id: 5}]
  b: {network: inside, host: h1}
  c: {network: inside, host: h1, port_security_enabled: false}
  d: {network: inside, host: h1, port_security_enabled: false}
routers:
  pair:
    hosts: [h1, h2]
    ha_network: inside
    project_id: shop
    distributed: false
    interfaces: [inside-v4]
    external_gateway: {network: outside, fixed_ips: [203.0.113.2], enable_snat: true}
    floating_ips: {203.0.113.10: a}
    routes: [{destination: 198.18.0.0/15, nexthop: 198.51.100.4}]
  lone:
    host: h1
    external_gateway: {network: uplink, dhcp: true, mac_address: "02:00:00:00:00:03"}
extensions:
  qos:
    policies:
      slow: {ports: [a], egress_kbps: 1000}
  sfc:
    chains:
      inspect:
        classifier: {source_port: a, protocol: tcp}
        hops:
          - group: [{ingress: c, egress: c}]
          - {ingress: d, egress: d}
