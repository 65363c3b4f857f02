"""The HTTP API: what a request passes on its way in, the routes, and the forms of their bodies."""
