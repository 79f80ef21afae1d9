"""The start of the branch for changes that need the servers stopped. There are none."""

revision = "dpagent_contract_1"
down_revision = "dpagent_start"
branch_labels = ("contract",)


def upgrade() -> None:
    pass
