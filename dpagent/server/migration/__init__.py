"""The Alembic environment that neutron-db-manage runs."""
