"""What has changed on this host, and when."""
