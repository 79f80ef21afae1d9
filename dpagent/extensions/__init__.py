"""The extension API and what runs behind it. Only `api` and `testing` are public."""
