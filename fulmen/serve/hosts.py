"""Which hosts are this machine's alone."""

import ipaddress


def is_loopback(host: str) -> bool:
    """No name but "localhost" counts, since what another resolves to may change."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False
