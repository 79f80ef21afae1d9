"""Throw-away hosts, wires and guests in namespaces, for the demo, tests and benchmarks."""
