"""The core's features: pure functions from the model and the host to values, flows and specs."""
