"""dpagent. Every module is private: the commands, options and file formats are the interface."""
