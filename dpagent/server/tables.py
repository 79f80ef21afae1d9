"""The plugin's tables. They change only by a new revision in migration/versions/."""

import sqlalchemy as sa
from neutron.db import models_v2
from neutron_lib.db import model_base
from sqlalchemy import orm


def _reference(column: str, **options: bool) -> "sa.Column[str]":
    return sa.Column(sa.String(36), sa.ForeignKey(column, ondelete="CASCADE"), nullable=False, **options)


class SegmentBinding(model_base.BASEV2):
    __tablename__ = "dpagent_segment_bindings"

    # No foreign key: a row outlives its segment, to tell the scheduler why the agent has the network.
    segment_id = sa.Column(sa.String(36), primary_key=True)
    agent_id = _reference("agents.id", primary_key=True)
    network_id = _reference("networks.id")
    is_removed = sa.Column(sa.Boolean, nullable=False)


class SchedulerTurn(model_base.BASEV2):
    """One row, which each writer of bindings updates first. Unlike a locking read, that holds on Galera."""

    __tablename__ = "dpagent_scheduler_turns"

    id = sa.Column(sa.Integer, primary_key=True, autoincrement=False)
    turn = sa.Column(sa.BigInteger, nullable=False)


class EdgeSite(model_base.BASEV2, model_base.HasId, model_base.HasProjectNoIndex):
    __tablename__ = "dpagent_edge_sites"

    name = sa.Column(sa.String(255), nullable=False)
    description = sa.Column(sa.String(255), nullable=False)
    physical_network = sa.Column(sa.String(64), nullable=False, unique=True)
    availability_zone = sa.Column(sa.String(255))


class RetiredEdgeSite(model_base.BASEV2, model_base.HasId):
    """A deleted site, until its aggregate in Placement is known to be empty."""

    __tablename__ = "dpagent_retired_edge_sites"


class EdgeNetwork(model_base.BASEV2):
    __tablename__ = "dpagent_edge_networks"

    network_id = _reference("networks.id", primary_key=True)
    edge_site_id = sa.Column(sa.String(36), sa.ForeignKey("dpagent_edge_sites.id"), nullable=False)
    network = orm.relationship(
        models_v2.Network,
        backref=orm.backref("dpagent_edge", lazy="joined", uselist=False, cascade="delete"),
    )
