"""Which network addresses a fetch may connect to."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

Network = IPv4Network | IPv6Network

_GLOBAL_UNICAST = ip_network("2000::/3")
"""The rest of IPv6 is local, multicast, or a way to write an IPv4 address, as NAT64 is."""
_NOT_PUBLIC = [
    ip_network(each)
    for each in (
        "168.63.129.16/32",  # Azure's host agent
        "192.0.0.0/24",  # older Pythons count most of it as global
        "192.88.99.0/24",  # 6to4 relays
        "2001::/23",  # Teredo and other protocols
        "2002::/16",  # 6to4
        "3fff::/20",  # documentation
    )
]


def is_permitted(address: str, allowed_networks: Iterable[Network] = ()) -> bool:
    """Whether it is public, or in a network that the operator has allowed."""
    ip: IPv4Address | IPv6Address = ip_address(address)
    if isinstance(ip, IPv6Address) and ip.ipv4_mapped:
        ip = ip.ipv4_mapped
    if any(ip in network for network in allowed_networks):
        return True
    is_unicast = ip in _GLOBAL_UNICAST if ip.version == 6 else not ip.is_multicast
    return is_unicast and ip.is_global and not any(ip in network for network in _NOT_PUBLIC)
