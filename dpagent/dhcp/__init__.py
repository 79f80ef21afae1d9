"""A dnsmasq in a namespace for each segment that this host serves addresses on."""
