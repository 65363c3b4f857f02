"""Rows that arrive over HTTP. A child process stores them, so that a replica's own stays free to serve."""
