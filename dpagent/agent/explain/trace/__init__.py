"""Following a packet through this host's switch and routers. `command.py` is the way in."""
