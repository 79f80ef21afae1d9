# shellcheck shell=bash disable=SC2034,SC2317
# Runs the plugin's phases, each given as one argument, against stand-ins for devstack's functions.
# Files go under $DEST. Whatever would touch the machine is only written to $DEST/calls.
set -euo pipefail
plugin=$(dirname "$0")/../../devstack

: "${ENABLED_SERVICES:=q-svc,q-agt,q-dhcp,q-l3,q-meta,ovn-controller,placement-api}"
: "${PHYSICAL_NETWORK=public}" "${OVS_PHYSICAL_BRIDGE=br-ex}" "${OVS_DATAPATH_TYPE:=system}"
: "${OVS_ENABLE_TUNNELING:=True}" "${TUNNEL_ENDPOINT_IP:=192.0.2.1}" "${TRANSPORT_URL:=rabbit://192.0.2.1/}"
DATA_DIR=$DEST/data NEUTRON_CONF=$DEST/neutron.conf DPAGENT_CONF=$DEST/etc/dpagent.conf
STACK_USER=$(id -un) SERVICE_PASSWORD=lab-only SERVICE_TIMEOUT=60 REGION_NAME=lab ENABLE_DEBUG_LOG_LEVEL=False
OVS_BRIDGE=br-int OVS_TUNNEL_BRIDGE=br-tun Q_META_DATA_IP=192.0.2.1 ENABLE_ISOLATED_METADATA=False
PUBLIC_BRIDGE=br-ex PUBLIC_SUBNET_NAME=public-subnet FLOATING_RANGE=203.0.113.0/24
NEUTRON_CREATE_INITIAL_NETWORKS=True service_plugins=router

record() { echo "$*" >>"$DEST/calls"; }
for name in install_package setup_develop run_process stop_process neutron_plugin_install_agent_packages \
    _neutron_ovs_base_add_bridge _neutron_ovs_base_add_public_bridge _configure_public_network_connectivity; do
    eval "$name() { record $name \"\$@\"; }"
done
sudo() { if [[ $1 =~ ^(install|rm)$ && ${!#} == "$DEST"/* ]]; then "$@"; else record sudo "$@"; fi; }
die() { echo "$2" >&2 && exit 1; }
openstack() { echo 203.0.113.1; }
is_ubuntu() { true; }
is_provider_network() { false; }
get_python_exec_prefix() { echo "${PREFIX:-/usr/local/bin}"; }
iniset() { printf '[%s]\n%s = %s\n' "$2" "$3" "$4" >>"$1"; }
iniset_rpc_backend() { iniset "$2" DEFAULT transport_url "$TRANSPORT_URL"; }
neutron_service_plugin_class_add() {
    service_plugins+=,$1
    iniset "$NEUTRON_CONF" DEFAULT service_plugins "$service_plugins"
}
enable_service() { for name; do ENABLED_SERVICES+=,$name; done; }
disable_service() { for name; do ENABLED_SERVICES=$(tr , '\n' <<<"$ENABLED_SERVICES" | grep -vx "$name" | paste -sd,); done; }
is_service_enabled() { for name; do [[ ,$ENABLED_SERVICES, == *,$name,* ]] && return; done; }

# shellcheck source=devstack/override-defaults
source "$plugin/override-defaults"
# shellcheck source=devstack/settings
source "$plugin/settings"
record services "$ENABLED_SERVICES"
for phase; do
    # shellcheck source=devstack/plugin.sh disable=SC2086
    source "$plugin/plugin.sh" $phase
    [[ $phase != "stack install" ]] || neutron_plugin_create_nova_conf "$DEST/nova.conf"
done
