"""Pure functions from the host's view to flows, one module per stage."""
