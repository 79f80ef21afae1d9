"""The support bundle: all that someone elsewhere needs to find a fault on this host."""
