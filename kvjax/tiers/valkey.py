"""A store that replicas share: a Valkey or Redis server, cluster, or primary behind sentinels."""

import contextlib
import itertools
import logging
import math
import numbers
import socket
import ssl
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from kvjax.errors import InvalidArgumentError, StorageError, UnsupportedError
from kvjax.tiers.storage import MAX_VALUE_BYTES, Bytes, Storage, check_entries, check_key, date_of
from kvjax.tiers.valkey_order import DATES, PREFIX, Eviction
from kvjax.tiers.valkey_url import parse_url

logger = logging.getLogger("kvjax.tiers")


class ValkeyStorage(Storage):
    """Keeps values under keys that start with `kvjax:v1:`. The server's `maxmemory` bounds them.

    `url` is `valkey://[user:password@]host[:port][/db]`, `valkeys://` for TLS, the same with
    `redis`, or `unix://path`; its query may hold the client's options, such as `ssl_ca_certs`.
    For a cluster, name any of its nodes. `valkey+sentinel://host[,host...]/service` asks sentinels.
    A request fails after `timeout` seconds of silence, and the next one connects again.

    Raises:
        InvalidArgumentError: The URL is malformed.
        StorageError: The host does not exist, or the server or its certificate refuses this URL.
            A server that is merely down is no error.
    """

    takes_dates = True
    _address: str
    _client: Any
    _errors: Any
    _failures: tuple[type[Exception], ...]
    _joining: threading.Lock
    _options: dict[str, Any]
    _secrets: list[str]
    _sentinels: Any = None

    def __init__(self, url: str, *, timeout: float = 5.0) -> None:
        try:
            import valkey

            from kvjax.tiers.valkey_sentinels import Sentinels
        except ImportError as error:
            raise UnsupportedError(
                "A Valkey or Redis store needs its client: pip install valkey."
            ) from error
        if not (isinstance(timeout, numbers.Real) and 0 < timeout < math.inf):
            raise InvalidArgumentError(f"timeout is a positive number of seconds, not {timeout!r}.")
        self._errors = valkey.exceptions
        self._address, options, sentinels, service = parse_url(url)
        self._secrets = [value for name, value in options.items() if name.endswith("password")]
        timeouts = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
        self._options = options = timeouts | options
        self._failures = valkey.ValkeyError, self._errors.ValkeyClusterException, OSError
        self._joining = threading.Lock()
        try:
            if sentinels:
                self._sentinels = Sentinels(sentinels, service, options)
                self._client = self._sentinels.client(valkey_connect_func=self._log_in)
            else:
                self._client = valkey.Valkey.from_url(
                    self._address, valkey_connect_func=self._log_in, **options
                )
            self._client.connection_pool.make_connection()  # checks the options; does not connect
        except (ValueError, TypeError, valkey.ValkeyError) as error:
            raise InvalidArgumentError(
                f"The storage URL's options do not fit together: {self._describe(error)}"
            ) from None
        self._eviction: Eviction | None = Eviction(self._client)
        self._probe()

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
        with self._reporting():
            values = [value or None for value in self._pipeline(commands)]
            self._pipeline([], dating=list(itertools.compress(keys, values)))
        return values

    def batch_set(self, keys: Sequence[str], values: Sequence[Bytes]) -> None:
        check_entries(keys, values)
        entries = [(key, memoryview(v).cast("B")) for key, v in zip(keys, values, strict=True)]
        entries.sort(key=lambda entry: date_of(entry[0]), reverse=True)
        with self._reporting():
            entries = entries[: self._make_room(entries)]
            commands = [("SET", _name(key), value) for key, value in entries]
            self._pipeline(commands, dating=[key for key, _ in entries])

    def batch_exists(self, keys: Sequence[str]) -> list[bool]:
        # TOUCH answers as EXISTS does, and also counts as a use for the server's eviction.
        commands = [("TOUCH", _name(key)) for key in keys]
        with self._reporting():
            found = [bool(count) for count in self._pipeline(commands)]
            self._pipeline([], dating=list(itertools.compress(keys, found)))
        return found

    def delete(self, key: str) -> None:
        with self._reporting():
            self._pipeline([("UNLINK", _name(key))], optional=[("ZREM", DATES, _name(key))])

    def clear(self) -> None:
        with self._reporting():
            names = self._client.scan_iter(match=f"{PREFIX}*", count=1000)
            self._pipeline([("UNLINK", name) for name in names])

    def close(self) -> None:
        self._client.close()
        if _is_one_server(self._client):
            self._client.connection_pool.disconnect()
        if self._sentinels is not None:
            self._sentinels.close()

    def _join_cluster(self, node: Any) -> None:
        """That `node` has said that it is part of a cluster, so use the cluster's client."""
        from valkey.cluster import ValkeyCluster

        with self._joining:
            if self._client is node:
                # The nodes may be given other slots at any time, so none can keep its keys' dates.
                self._eviction = None
                self._client = ValkeyCluster.from_url(
                    self._address, require_full_coverage=False, **self._options
                )
                node.connection_pool.disconnect(inuse_connections=False)

    def _make_room(self, entries: Sequence[tuple[str, memoryview]]) -> int:
        """How many of the entries to write."""
        if entries and (eviction := self._eviction) is not None:
            dates = [date_of(key) for key, _ in entries]
            try:
                return eviction.make_room(dates, max(value.nbytes for _, value in entries))
            except self._errors.ResponseError as error:
                self._check_can_order(error)
        return len(entries)

    def _check_can_order(self, reply: object) -> None:
        """Stop keeping dates if the server is too old for that, or this user may not."""
        if self._eviction is None or not isinstance(reply, self._errors.ResponseError):
            return
        is_unknown = str(reply).startswith(("unknown command", "syntax error"))
        if is_unknown or isinstance(reply, self._errors.NoPermissionError):
            self._eviction = None
            message = "The server at %s is left to evict, in a less useful order: %s"
            logger.warning(message, self._address, self._describe(reply))

    def _pipeline(
        self,
        commands: Sequence[tuple[Any, ...]],
        dating: Sequence[str] = (),
        optional: Sequence[tuple[Any, ...]] = (),
    ) -> list[Any]:
        """The replies to `commands`. Dating keys, like the `optional` commands, may be refused."""
        dates = [part for key in dating if (date := date_of(key)) for part in (date, _name(key))]
        if dates and self._eviction is not None:
            optional = [*optional, ("ZADD", DATES, "GT", *dates)]
        client = self._client
        with client.pipeline(transaction=False) as pipeline:
            for command in (*optional, *commands):
                pipeline.execute_command(*command)
            # Its own error would quote the value.
            replies: list[Any] = pipeline.execute(raise_on_error=False)
        if _is_one_server(client) and any(map(_is_from_cluster, replies)):
            self._join_cluster(client)
            return self._pipeline(commands)
        for reply in replies[: len(optional)]:
            self._check_can_order(reply)
        for reply in replies[len(optional) :]:
            if isinstance(reply, Exception):
                raise reply
        return replies[len(optional) :]

    def _log_in(self, connection: Any) -> None:
        """Set up a new connection. A reply to that may echo the password, so none is quoted."""
        errors = self._errors
        try:
            connection.on_connect()
            return
        except errors.InvalidResponse:
            problem = "it does not speak the Valkey or Redis protocol"
        except errors.AuthenticationError:
            problem = "it wants another user name or password, or none"
        except errors.ResponseError as error:
            if str(error).startswith("BUSY"):
                raise errors.ConnectionError("it is busy with a script") from None
            has_no_db = "DB index" in str(error) or "SELECT" in str(error)
            problem = "it has no such database" if has_no_db else "it refused the login"
        raise errors.AuthenticationError(problem)

    def _probe(self) -> None:
        """Raise for what waiting cannot mend."""
        errors = self._errors
        try:
            # A node of a cluster refuses keys of two slots in one command, whichever it has.
            self._pipeline([], optional=[("TOUCH", _name("0" * 64), _name("1" * 64))])
            self._pipeline([("TOUCH", _name("0" * 64))])
        except self._failures as error:
            refusals = errors.AuthenticationError, errors.NoPermissionError, errors.InvalidResponse
            refusal = self._sentinels and self._sentinels.refusal()
            reason = refusal or self._describe(error)
            if refusal or isinstance(error, refusals) or _is_lasting(error.__context__):
                self.close()
                raise StorageError(f"Cannot use the server at {self._address}: {reason}") from None
            logger.warning("The server at %s is down, so pages miss: %s", self._address, reason)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except self._failures as error:
            if isinstance(error, self._errors.ReadOnlyError) and _is_one_server(self._client):
                # After a failover the name leads to a new primary, which takes a new connection.
                self._client.connection_pool.disconnect(inuse_connections=False)
            reason = self._describe(error)
            raise StorageError(f"The server at {self._address} failed: {reason}") from None

    def _describe(self, error: Exception) -> str:
        text = str(error).partition(", with args beginning with")[0]
        for secret in filter(None, self._secrets):
            text = text.replace(secret, "***")
        return text


def _is_one_server(client: Any) -> bool:
    """A cluster's client has a pool for each node instead."""
    return hasattr(client, "connection_pool")


def _is_from_cluster(reply: object) -> bool:
    is_error = isinstance(reply, Exception)
    return is_error and str(reply).startswith(("MOVED", "ASK", "CROSSSLOT", "CLUSTERDOWN"))


def _name(key: str) -> str:
    return PREFIX + check_key(key)


def _is_lasting(cause: BaseException | None) -> bool:
    """Whether a failure to connect means a wrong name or certificate, rather than an outage."""
    if isinstance(cause, socket.gaierror):
        return cause.errno != socket.EAI_AGAIN
    was_cut_off = isinstance(cause, ssl.SSLEOFError | ssl.SSLZeroReturnError | ssl.SSLSyscallError)
    return isinstance(cause, ssl.SSLError) and not was_cut_off
