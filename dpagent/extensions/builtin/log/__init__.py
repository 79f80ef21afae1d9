"""Security-group logging."""
