"""What was asked for, and this host's share of it. Pure: nothing here does I/O."""
