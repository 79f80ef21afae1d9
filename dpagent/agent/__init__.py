"""The daemon: configuration, the loop and its control socket."""
