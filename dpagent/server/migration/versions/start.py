"""The root of the two branches that neutron-db-manage expects."""

revision = "dpagent_start"
down_revision = None


def upgrade() -> None:
    pass
