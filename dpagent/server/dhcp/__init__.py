"""DHCP scheduling by segment."""
