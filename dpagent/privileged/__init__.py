"""Every act that needs root, as narrow oslo.privsep verbs.

A verb checks each name that it is given, builds each command line itself, and takes paths and users
from the helper's own configuration. None runs a caller's command.
"""
