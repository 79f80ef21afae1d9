# One host with bridge_mappings = lan:br-lan: a web pair that shares an address by VRRP, and its database.
version: 1

networks:
  lan:
    dns_domain: shop.example
    segments:
      lan: {network_type: flat, physical_network: lan}
    subnets:
      lan-v4:
        cidr: 198.51.100.0/24
        gateway_ip: 198.51.100.1
        dhcp_servers: {edge-1: 198.51.100.2}

address_groups:
  admins: {addresses: [203.0.113.0/24]}

security_groups:
  managed:
    rules:
      - {direction: egress}
      - {direction: ingress, protocol: tcp, port_range_min: 22, remote_address_group: admins}
  web:
    rules:
      - {direction: ingress, protocol: tcp, port_range_min: 443}
      - {direction: ingress, protocol: vrrp, remote_group: web}
  database:
    rules:
      - {direction: ingress, protocol: tcp, port_range_min: 5432, remote_group: web}

ports:
  web-1: &web
    network: lan
    host: edge-1
    fixed_ips: [198.51.100.11]
    security_groups: [managed, web]
    allowed_address_pairs: [{ip_address: 198.51.100.10}]
  web-2:
    <<: *web
    fixed_ips: [198.51.100.12]
  db:
    network: lan
    host: edge-1
    fixed_ips: [198.51.100.13]
    dns_name: db
    security_groups: [managed, database]
