"""A store that replicas share: a Valkey or Redis server."""

import contextlib
import math
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any

from kvjax.errors import InvalidArgumentError, StorageError, UnsupportedError
from kvjax.tiers.storage import MAX_VALUE_BYTES, Bytes, Storage, check_entries, check_key

_SCHEMES = ("valkey", "valkeys", "redis", "rediss", "unix")
_PREFIX = "kvjax:v1:"


class ValkeyStorage(Storage):
    """Keeps values under keys that start with `kvjax:v1:`. The server's `maxmemory` bounds them.

    `url` is `valkey://[user:password@]host[:port][/db]`, `valkeys://` for TLS, the same with
    `redis`, or `unix://path`; its query may hold the client's options, such as `ssl_ca_certs`.
    A request fails after `timeout` seconds of silence, and the next one connects again.
    """

    def __init__(self, url: str, *, timeout: float = 5.0) -> None:
        try:
            import valkey
        except ImportError as error:
            raise UnsupportedError(
                "A Valkey or Redis store needs its client: pip install valkey."
            ) from error
        if not 0 < timeout < math.inf:
            raise InvalidArgumentError(f"timeout is a positive number of seconds, not {timeout}.")
        self._errors = (valkey.ValkeyError, OSError)
        try:
            self._address = _without_secrets(url)
            options = {"ssl_check_hostname": True} if url.startswith(("valkeys", "rediss")) else {}
            self._client = valkey.Valkey.from_url(
                url, socket_timeout=timeout, socket_connect_timeout=timeout, **options
            )
            self._client.connection_pool.make_connection()  # checks the options; does not connect
        except (ValueError, TypeError, valkey.ValkeyError):
            # The client's own message may quote the password.
            raise InvalidArgumentError(
                "The storage URL is not of the form SCHEME://[user:password@]host[:port][/db], "
                f"with SCHEME one of {', '.join(_SCHEMES)}, or it has an unknown option. "
                "Percent-encode any of /?#@ in a password."
            ) from None

    def __repr__(self) -> str:
        return f"ValkeyStorage({self._address!r})"

    def get(self, key: str) -> bytes | None:
        return self.batch_get([key])[0]

    def set(self, key: str, value: Bytes) -> None:
        self.batch_set([key], [value])

    def exists(self, key: str) -> bool:
        return self.batch_exists([key])[0]

    def batch_get(self, keys: Sequence[str]) -> list[bytes | None]:
        # A range rather than GET, so that a server with a raised limit cannot send more than ours.
        commands = [("GETRANGE", _name(key), 0, MAX_VALUE_BYTES - 1) for key in keys]
        return [value or None for value in self._pipeline(commands)]

    def batch_set(self, keys: Sequence[str], values: Sequence[Bytes]) -> None:
        check_entries(keys, values)
        entries = zip(keys, values, strict=True)
        self._pipeline([("SET", _name(key), memoryview(value).cast("B")) for key, value in entries])

    def batch_exists(self, keys: Sequence[str]) -> list[bool]:
        # TOUCH answers as EXISTS does, and also counts as a use for the server's eviction.
        return [bool(count) for count in self._pipeline([("TOUCH", _name(key)) for key in keys])]

    def delete(self, key: str) -> None:
        self._pipeline([("UNLINK", _name(key))])

    def clear(self) -> None:
        with self._reporting():
            names = list(self._client.scan_iter(match=f"{_PREFIX}*", count=1000))
        self._pipeline([("UNLINK", name) for name in names])

    def close(self) -> None:
        self._client.connection_pool.disconnect()

    def _pipeline(self, commands: Sequence[tuple[Any, ...]]) -> list[Any]:
        with self._reporting(), self._client.pipeline(transaction=False) as pipeline:
            for command in commands:
                pipeline.execute_command(*command)
            replies = pipeline.execute(raise_on_error=False)  # its own error would quote the value
            for reply in replies:
                if isinstance(reply, Exception):
                    raise reply
            return replies

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except self._errors as error:
            raise StorageError(f"The server at {self._address} failed: {error}") from None


def _name(key: str) -> str:
    return _PREFIX + check_key(key)


def _without_secrets(url: str) -> str:
    parts = urllib.parse.urlsplit(url)
    # An "@" after the host means that an unescaped password has cut the address short.
    cut_short = "@" in parts.path + parts.query + parts.fragment and parts.scheme != "unix"
    located = parts.path if parts.scheme == "unix" else parts.hostname
    if parts.scheme not in _SCHEMES or cut_short or not located:
        raise ValueError
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
