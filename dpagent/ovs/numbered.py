"""Earlier names, which only tests/unit/test_fuzz.py still uses."""

from dpagent.ovs import flow, id_table

(GROUPS, METERS), Numbered = flow.Family, id_table.IdTable
