"""Routers that run on several hosts, of which one at a time is the master."""
