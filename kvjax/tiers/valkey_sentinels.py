"""Finds a Valkey or Redis primary through its sentinels."""

from collections.abc import Sequence
from typing import Any

import valkey
from valkey.sentinel import Sentinel


class Sentinels:
    """`options` are the client's. Those that start with `sentinel_` are the sentinels' login."""

    def __init__(
        self, places: Sequence[tuple[str, int]], service: str, options: dict[str, Any]
    ) -> None:
        self._service = service
        self._options = {k: v for k, v in options.items() if not k.startswith("sentinel_")}
        theirs = {k: v for k, v in options.items() if k.startswith(("socket_", "ssl"))}
        theirs |= {name: options.get(f"sentinel_{name}") for name in ("username", "password")}
        self._manager = Sentinel(places, sentinel_kwargs=theirs)

    def client(self, **more: Any) -> Any:
        """Each of its new connections goes to the primary of that moment."""
        return self._manager.master_for(self._service, **self._options, **more)

    def refusal(self) -> str | None:
        """Why waiting will not help. To the client, all of this looks like sentinels being down."""
        problem = None
        for sentinel in self._manager.sentinels:
            try:
                if self._service in sentinel.sentinel_masters():
                    return None
                problem = f"Sentinel knows no service named {self._service!r}"
            except valkey.AuthenticationError:
                problem = "Sentinel wants another sentinel_username or sentinel_password, or none"
            except valkey.ResponseError:
                problem = "it refused a Sentinel command"
            except (valkey.ValkeyError, OSError):
                continue
        return problem

    def close(self) -> None:
        for sentinel in self._manager.sentinels:
            sentinel.connection_pool.disconnect()
