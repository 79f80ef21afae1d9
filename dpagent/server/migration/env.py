"""Alembic runs this file. The plugin's revisions are counted in a table of their own."""

from alembic import context
from neutron.db.migration.connection import DBConnection

_VERSION_TABLE = "alembic_version_dpagent"


def _migrate(**target: object) -> None:
    context.configure(version_table=_VERSION_TABLE, **target)
    with context.begin_transaction():
        context.run_migrations()


_database = context.config.neutron_config.database
if not context.is_offline_mode():
    with DBConnection(_database.connection, context.config.attributes.get("connection")) as _connection:
        _migrate(connection=_connection)
elif _database.connection:
    _migrate(url=_database.connection)
else:
    _migrate(dialect_name=_database.engine)
