"""Loopback ports for the servers that tests start."""

import contextlib
import socket
import sys


@contextlib.contextmanager
def reserved_port():
    """A port that the system hands to nobody else, however late or often a server binds it.

    Linux lets sockets with SO_REUSEADDR share a port while only one of them listens. With none
    listening, connections are refused, as by a server that is down. Other systems do not share
    it, so there the port is only one that was free.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":
            holder.close()
        yield port
