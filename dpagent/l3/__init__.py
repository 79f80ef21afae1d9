"""Routers: rendering their state (pure), and keeping their namespaces in step."""
