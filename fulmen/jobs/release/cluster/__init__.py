"""Releasing to running servers, and on Ray. A command imports Ray only to reach a dashboard."""
