"""dpagent. Every module is private: the commands, options and file formats are the interface."""

__version__ = "0.1.0"
