# shellcheck shell=bash
# devstack sources this file at each phase. docs/devstack.md describes it.

function dpagent_serves {
    [[ ,${DPAGENT_SERVICES// /}, == *,"$1",* ]]
}

function dpagent_command {
    echo "$(get_python_exec_prefix)/dpagent"
}

function install_dpagent_packages {
    local packages
    is_ubuntu || die "$LINENO" "dpagent's devstack plugin knows only Debian's and Ubuntu's package names"
    mapfile -t packages < <(awk 'NF == 1 && !/^#/' "$DPAGENT_DIR/bindep.txt")
    neutron_plugin_install_agent_packages
    install_package "${packages[@]}"
}

function configure_dpagent_server {
    neutron_service_plugin_class_add segments
    neutron_service_plugin_class_add dpagent
    iniset "$NEUTRON_CONF" DEFAULT network_scheduler_driver dpagent.server.scheduler.SegmentScheduler
}

# lib/neutron calls this for each of Nova's files, at a time when nothing else writes to them.
function neutron_plugin_create_nova_conf {
    iniset "$1" neutron service_metadata_proxy True
    iniset "$1" neutron metadata_proxy_shared_secret "$SERVICE_PASSWORD"
    if is_service_enabled placement-api placement-client; then
        iniset "$1" scheduler query_placement_for_routed_network_aggregates True
    fi
}

function configure_dpagent {
    local extensions=$DPAGENT_EXTENSIONS mappings=${OVS_BRIDGE_MAPPINGS:-} mapping
    if is_service_enabled q-qos neutron-qos; then
        extensions=qos${extensions:+,$extensions}
    fi
    if [[ -z $mappings && -n $PHYSICAL_NETWORK && -n $OVS_PHYSICAL_BRIDGE ]]; then
        mappings=$PHYSICAL_NETWORK:$OVS_PHYSICAL_BRIDGE
    fi
    _neutron_ovs_base_add_bridge "$OVS_BRIDGE"
    for mapping in ${mappings//,/ }; do
        _neutron_ovs_base_add_bridge "${mapping#*:}"
    done
    if dpagent_serves l3; then
        _neutron_ovs_base_add_public_bridge
        _configure_public_network_connectivity
    fi

    sudo install -d -o "$STACK_USER" "$(dirname "$DPAGENT_CONF")"
    install -m 600 /dev/null "$DPAGENT_CONF"
    iniset_rpc_backend neutron "$DPAGENT_CONF"
    iniset "$DPAGENT_CONF" DEFAULT debug "$ENABLE_DEBUG_LOG_LEVEL"
    iniset "$DPAGENT_CONF" DEFAULT state_path "$DPAGENT_STATE_PATH"
    iniset "$DPAGENT_CONF" DEFAULT services "$DPAGENT_SERVICES"
    iniset "$DPAGENT_CONF" DEFAULT dnsmasq_local_resolv True
    iniset "$DPAGENT_CONF" DEFAULT nova_metadata_host "$Q_META_DATA_IP"
    iniset "$DPAGENT_CONF" DEFAULT metadata_proxy_shared_secret "$SERVICE_PASSWORD"
    iniset "$DPAGENT_CONF" DEFAULT enable_isolated_metadata "$ENABLE_ISOLATED_METADATA"
    iniset "$DPAGENT_CONF" ovs integration_bridge "$OVS_BRIDGE"
    iniset "$DPAGENT_CONF" ovs datapath_type "$OVS_DATAPATH_TYPE"
    iniset "$DPAGENT_CONF" ovs bridge_mappings "$mappings"
    iniset "$DPAGENT_CONF" agent extensions "$extensions"
    if [[ $OVS_ENABLE_TUNNELING == True ]]; then
        iniset "$DPAGENT_CONF" ovs tunnel_bridge "$OVS_TUNNEL_BRIDGE"
        iniset "$DPAGENT_CONF" ovs local_ip "$TUNNEL_ENDPOINT_IP"
        iniset "$DPAGENT_CONF" agent tunnel_types "$Q_ML2_TENANT_NETWORK_TYPE"
    fi
}

function start_dpagent {
    run_process dpagent "$(dpagent_command) run --config-file $DPAGENT_CONF" root root
    sudo "$(dpagent_command)" status --config-file "$DPAGENT_CONF" --wait "$SERVICE_TIMEOUT" ||
        die "$LINENO" "dpagent is not ready; see: journalctl --unit devstack@dpagent"
}

# devstack does this only for q-l3 and OVN. It lets the host reach floating IPs, and guests get out.
function give_dpagent_host_the_public_gateway {
    local gateway
    gateway=$(openstack --os-cloud devstack-admin --os-region "$REGION_NAME" \
        subnet show "$PUBLIC_SUBNET_NAME" --format value --column gateway_ip)
    sudo ip address replace "$gateway/${FLOATING_RANGE#*/}" dev "$PUBLIC_BRIDGE"
    sudo ip link set "$PUBLIC_BRIDGE" up
    sudo sysctl -w net.ipv4.ip_forward=1
}

function stop_dpagent {
    stop_process dpagent
    # A stopped agent leaves its flows, namespaces and servers running.
    if [[ -e $DPAGENT_CONF ]]; then
        sudo "$(dpagent_command)" cleanup --config-file "$DPAGENT_CONF" ||
            warn "$LINENO" "dpagent could not clean up; run its cleanup command once Open vSwitch is up"
    fi
}

if is_service_enabled dpagent; then
    case "$1 ${2:-}" in
    "stack pre-install")
        install_dpagent_packages
        ;;
    "stack install")
        # Neutron itself, which the server plugin needs, has just been installed.
        setup_develop "$DPAGENT_DIR" neutron
        ;;
    "stack post-config")
        configure_dpagent
        if is_service_enabled q-svc neutron-api; then
            configure_dpagent_server
        fi
        ;;
    "stack extra")
        # Not sooner: local.conf's post-config sections are merged after that phase.
        start_dpagent
        if dpagent_serves l3 && is_service_enabled q-svc neutron-api && ! is_provider_network &&
            [[ $NEUTRON_CREATE_INITIAL_NETWORKS == True ]]; then
            give_dpagent_host_the_public_gateway
        fi
        ;;
    "unstack "*)
        stop_dpagent
        ;;
    "clean "*)
        sudo rm -rf "$DPAGENT_STATE_PATH" "$DPAGENT_CONF"
        ;;
    esac
fi
