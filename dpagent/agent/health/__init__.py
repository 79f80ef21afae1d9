"""Checks of the network around the agent. They only report: no port, flow or readiness depends on them."""
