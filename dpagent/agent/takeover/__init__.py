"""Starting on a host that other agents run, or have run."""
