"""The extensions that come with dpagent. Each imports only the public API."""
