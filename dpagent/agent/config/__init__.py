"""From ini files, ours or Neutron's, to checked settings."""
