"""Tells this machine's names and addresses from those of others."""

import ipaddress


def is_loopback(host: str) -> bool:
    """Return whether a host name or an IP address can only mean this machine."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
