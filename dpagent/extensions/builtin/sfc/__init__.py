"""Service chains: steering a port's traffic through other guests."""
