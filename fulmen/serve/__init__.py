"""The HTTP service and its Ray Serve deployment."""
