"""Releasing to running servers, and on Ray. Only `job` and `on_ray` import Ray, and a command imports neither."""
