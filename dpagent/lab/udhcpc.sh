#!/bin/sh
# udhcpc's hook in a lab guest. It configures the interface and prints the lease, and touches no file.
# shellcheck disable=SC2154  # udhcpc sets the variables.
case "$1" in
bound | renew)
    ip -4 address flush dev "$interface"
    ip address add "$ip/$mask" broadcast + dev "$interface"
    [ -z "$mtu" ] || ip link set "$interface" mtu "$mtu"
    [ -z "$router" ] || ip route replace default via "${router%% *}" dev "$interface" onlink
    env | sed 's/^/lease /'
    ;;
esac
