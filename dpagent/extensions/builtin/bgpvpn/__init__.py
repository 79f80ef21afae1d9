"""Attaching networks to a BGP EVPN."""
