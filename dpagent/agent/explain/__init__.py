"""The answers behind the commands that explain: each reads the running agent, and changes nothing."""
