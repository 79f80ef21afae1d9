"""Speed and memory, measured in the lab. docs/performance.md has the method and the figures."""
