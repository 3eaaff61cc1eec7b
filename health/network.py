"""Keeping collectives on the one address that a node was given."""

import asyncio
import datetime
import ipaddress
import os
import socket

import psutil

NEVER = datetime.timedelta(days=365)
"""A collective's timeout. The supervisor finds a hang, and knows whom to blame; this would blame whoever waited."""


def listen_on(address: str) -> socket.socket:
    """On a free port."""
    return socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)


async def answers(address: str) -> bool:
    """Whether anything listens at HOST:PORT. What is no such address is taken to."""
    host, _, port = address.rpartition(":")
    if not port.isdecimal():
        return True
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(host.strip("[]"), int(port)), 3)
    except (OSError, OverflowError):
        return False
    writer.close()
    return True


def url_of(address: str, port: int) -> str:
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def collective_environment(address: str) -> dict[str, str]:
    """gloo and NCCL would each pick an interface by the host's name. On a cluster, the user's choice stands."""
    if ipaddress.ip_address(address).is_loopback:
        return {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    names = [name for name, held in psutil.net_if_addrs().items() if any(each.address == address for each in held)]
    return {"GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", names[0])} if names else {}
