"""The API extensions. Neutron loads each file here, and looks for a class named after it."""
