"""Tempest tests of the dhcp-segment-scheduler and edge-sites extensions."""
