"""The options that each installer sets for an Open vSwitch host, with the lab's addresses and physnet.

Each folder stands for /etc/neutron. Its broker.json holds what the installer defines in RabbitMQ.
"""

from pathlib import Path

FOLDER = Path(__file__).parent
INSTALLERS = sorted(path.parent.name for path in FOLDER.glob("*/neutron.conf"))
FILES = ("neutron.conf", "openvswitch_agent.ini", "dhcp_agent.ini", "l3_agent.ini", "metadata_agent.ini")
