"""What the services that run in namespaces share."""
