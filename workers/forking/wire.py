"""What an owner, a keeper and a child say to each other, over sockets that only they hold."""

import asyncio
import os
import pickle
import socket
import struct
from typing import Any, Literal

from msgspec import Struct

Activity = Literal["idle", "starting", "working", "waiting"]

_LENGTH = struct.Struct("<Q")
_CREDENTIALS = struct.Struct("3i")


class Spec(Struct, frozen=True):
    """A child to be: an instance of the class `target` ("module:Class"), whose methods its owner calls."""

    role: str
    index: int
    target: str
    log: str
    env: dict[str, str]
    scratch: str | None = None
    """A folder that goes when the child does."""
    python: str | None = None
    """The interpreter for a child that is not forked, if not its owner's."""
    command: tuple[str, ...] = ()
    """Another maker's program, run in place of `target` and takes no calls. Descriptors are its stdout and stderr."""


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


def receive(connection: socket.socket) -> Any:
    def exactly(count: int) -> bytes:
        data = b""
        while len(data) < count:
            if not (more := connection.recv(count - len(data), socket.MSG_WAITALL)):
                raise EOFError
            data += more
        return data

    return pickle.loads(exactly(*_LENGTH.unpack(exactly(_LENGTH.size))))


async def read(reader: asyncio.StreamReader) -> Any:
    """The next message, or None if the other side has gone."""
    try:
        return pickle.loads(await reader.readexactly(*_LENGTH.unpack(await reader.readexactly(_LENGTH.size))))
    except (EOFError, ConnectionError):
        return None


def trusted_peer(connection: socket.socket) -> int:
    """The other side's pid. Anyone can reach an abstract socket, so both sides insist on their own user."""
    pid, uid, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    if uid != os.geteuid():
        raise PermissionError(f"the other side of the socket belongs to user {uid}")
    return pid
