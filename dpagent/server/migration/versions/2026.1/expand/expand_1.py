"""Segment bindings and edge sites."""

import sqlalchemy as sa
from alembic import op

revision = "dpagent_expand_1"
down_revision = "dpagent_start"
branch_labels = ("expand",)

_ID = sa.String(36)


def upgrade() -> None:
    op.create_table(
        "dpagent_segment_bindings",
        sa.Column("segment_id", _ID, primary_key=True),
        sa.Column("agent_id", _ID, sa.ForeignKey("agents.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("network_id", _ID, sa.ForeignKey("networks.id", ondelete="CASCADE"), nullable=False),
        sa.Column("is_removed", sa.Boolean, nullable=False),
    )
    turns = op.create_table(
        "dpagent_scheduler_turns",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("turn", sa.BigInteger, nullable=False),
    )
    op.bulk_insert(turns, [{"id": 1, "turn": 0}])
    op.create_table(
        "dpagent_edge_sites",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("project_id", sa.String(255)),
        sa.Column("name", sa.String(255), nullable=False),
        sa.Column("description", sa.String(255), nullable=False),
        sa.Column("physical_network", sa.String(64), nullable=False, unique=True),
        sa.Column("availability_zone", sa.String(255)),
    )
    op.create_table("dpagent_retired_edge_sites", sa.Column("id", _ID, primary_key=True))
    op.create_table(
        "dpagent_edge_networks",
        sa.Column("network_id", _ID, sa.ForeignKey("networks.id", ondelete="CASCADE"), primary_key=True),
        sa.Column("edge_site_id", _ID, sa.ForeignKey("dpagent_edge_sites.id"), nullable=False),
    )
