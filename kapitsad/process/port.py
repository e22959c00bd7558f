"""Claiming the port."""

import errno
import os
import socket

from kapitsad.errors import Refused


def listen(host: str, port: int) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(addresses, key=lambda found: found[0] != socket.AF_INET)
        # macOS lets one address and the wildcard be bound to the same port, so binding alone would not tell.
        families = {family, socket.AF_INET} if host == "::" else {family}
        if port and any(_answers_on_loopback(kind, port) for kind in families):
            raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
        listener = socket.create_server(address[:2], family=family, backlog=2048, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise Refused(
                f"port {port} is taken on {host}: stop what holds it (`lsof -i :{port}`, `kapitsad service status`) "
                "or choose another with --port"
            ) from None
        raise Refused(f"cannot listen on {host} port {port}: {error}") from None
    # asyncio turns Nagle's algorithm off only where the protocol is named, and each token would wait on the last's ACK.
    return socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, listener.detach())


def _answers_on_loopback(family: socket.AddressFamily, port: int) -> bool:
    with socket.socket(family) as client:
        client.settimeout(1)
        return client.connect_ex(("127.0.0.1" if family == socket.AF_INET else "::1", port)) == 0
