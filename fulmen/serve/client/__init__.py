"""The Python client of the HTTP API. It loads neither Ray nor Numba."""

from fulmen.serve.client.calls import BatchReport
from fulmen.serve.client.clients import AsyncClient, Client

__all__ = ["AsyncClient", "BatchReport", "Client"]
