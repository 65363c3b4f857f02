"""A server's metrics and logs."""
