"""The address on which the server listens, and the token that protects it."""

import ipaddress
import os
import socket
from dataclasses import dataclass

from segrun.errors import OptionError, SegrunError

TOKEN_VARIABLE = "SEGSERVE_TOKEN"


@dataclass(frozen=True)
class ListenAddress:
    """A resolved address, so that the one that is checked is also the one that is bound."""

    family: socket.AddressFamily
    socket_address: tuple[object, ...]

    @property
    def ip(self) -> str:
        return str(self.socket_address[0])


def resolve_address(host: str, port: int) -> ListenAddress:
    """Resolve `host`, preferring IPv4. Raises `OptionError` if it is unknown."""
    try:
        candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise OptionError(f"--host {host!r} is neither an address nor a known name.") from error
    addresses = [ListenAddress(family, address) for family, *_, address in candidates]
    return min(addresses, key=lambda address: address.family != socket.AF_INET)


def validate_token(ip: str, token: str | None, no_auth: bool) -> str | None:
    """Return the token that clients must send, or None if they need none.

    Raises `OptionError` if the token is unusable, or if there is neither a token nor `no_auth`
    and `ip` is not a loopback address.
    """
    # A secret that is read from a file often ends in a newline, which a header cannot contain.
    token = token and token.strip()
    if no_auth:
        if token:
            raise OptionError(f"--no-auth contradicts {TOKEN_VARIABLE}. Remove one of them.")
        return None
    if token is None and not ipaddress.ip_address(ip).is_loopback:
        raise OptionError(
            f"Other machines can reach {ip}. Set {TOKEN_VARIABLE} to a secret, or give --no-auth "
            "if a proxy or a firewall protects the port."
        )
    if token is not None and not (token and token.isascii() and token.isprintable()):
        raise OptionError(f"{TOKEN_VARIABLE} is set, but it is empty or not printable ASCII.")
    return token


def bind_socket(address: ListenAddress) -> socket.socket:
    """Return a bound socket that does not listen yet. Raises `SegrunError` if binding fails."""
    # asyncio disables Nagle's algorithm, a 40 ms delay, only on sockets that name their protocol.
    listener = socket.socket(address.family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    if os.name == "posix":  # On Windows, SO_REUSEADDR would let two servers share a port.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(address.socket_address)
    except OSError as error:
        listener.close()
        port = address.socket_address[1]
        raise SegrunError(
            f"Cannot listen on port {port} of {address.ip}: {error.strerror}."
        ) from error
    return listener
