"""The Neutron service plugin and its `openstack` commands. Nothing here runs in the agent."""
