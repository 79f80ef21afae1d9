from tests.devstack.stack import STACK, Stack


def test_controller_runs_dpagent_in_place_of_the_four_agents(tmp_path):
    stack = Stack(tmp_path)
    calls = stack.run(*STACK)
    assert calls[0] == "services q-svc,placement-api,dpagent,neutron-segments"
    [packages] = (call.split() for call in calls if call.startswith("install_package"))
    assert "dnsmasq-base" in packages
    assert "mariadb-server" not in packages
    assert calls[-5:] == [
        f"run_process dpagent /usr/local/bin/dpagent run --config-file {stack.agent_file} root root",
        f"sudo /usr/local/bin/dpagent status --config-file {stack.agent_file} --wait 60",
        "sudo ip address replace 203.0.113.1/24 dev br-ex",
        "sudo ip link set br-ex up",
        "sudo sysctl -w net.ipv4.ip_forward=1",
    ]
    agent, nova = stack.options("etc/dpagent.conf"), stack.options("nova.conf")
    assert agent["DEFAULT"]["services"] == "l2,dhcp,l3"
    assert agent["ovs"]["bridge_mappings"] == "public:br-ex"
    assert agent["agent"] == {"extensions": "", "tunnel_types": "vxlan"}
    assert agent["DEFAULT"]["metadata_proxy_shared_secret"] == nova["neutron"]["metadata_proxy_shared_secret"]
    assert nova["scheduler"] == {"query_placement_for_routed_network_aggregates": "True"}
    assert stack.agent_file.stat().st_mode & 0o077 == 0


def test_compute_node_gets_no_server_and_no_public_bridge(tmp_path):
    stack = Stack(
        tmp_path,
        ENABLED_SERVICES="n-cpu,q-qos",
        DPAGENT_SERVICES="l2",
        DPAGENT_EXTENSIONS="fwaas",
        OVS_BRIDGE_MAPPINGS="rack1:br-rack1,rack2:br-rack2",
        OVS_ENABLE_TUNNELING="False",
    )
    calls = stack.run(*STACK)
    assert [call for call in calls if call.startswith(("_", "sudo ip"))] == [
        "_neutron_ovs_base_add_bridge br-int",
        "_neutron_ovs_base_add_bridge br-rack1",
        "_neutron_ovs_base_add_bridge br-rack2",
    ]
    assert stack.options("neutron.conf") == {}
    assert stack.options("etc/dpagent.conf")["agent"] == {"extensions": "qos,fwaas"}


def test_unstack_and_clean_work_before_and_after_a_stack(tmp_path):
    stack = Stack(tmp_path)
    assert stack.run("unstack", "clean")[1:] == ["stop_process dpagent"]
    stack.run(*STACK)
    (tmp_path / "data/dpagent").mkdir(parents=True)
    assert stack.run("unstack", "clean")[1:] == [
        "stop_process dpagent",
        f"sudo /usr/local/bin/dpagent cleanup --config-file {stack.agent_file}",
    ]
    assert not stack.agent_file.exists()
    assert list((tmp_path / "data").iterdir()) == []
