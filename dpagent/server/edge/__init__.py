"""Edge sites, and their mirror in Placement."""
