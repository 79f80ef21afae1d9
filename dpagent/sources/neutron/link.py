from dpagent.sources.neutron.connection import SharedConnection as Link

__all__ = ["Link"]
