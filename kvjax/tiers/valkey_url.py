"""Checks a Valkey or Redis URL. The client would ignore many mistakes, or meet them only later.

No message quotes any part of the URL, since a mistake can put the password anywhere in it.
"""

import math
import os
import re
import ssl
import urllib.parse
from collections.abc import Callable
from typing import Any, NamedTuple

from kvjax.errors import InvalidArgumentError

_PLAIN, _TLS = ("valkey", "redis"), ("valkeys", "rediss")
_SCHEMES = (*_PLAIN, *_TLS, "unix")
_SENTINEL_PORT = 26379
_SENTINEL_URL = re.compile(
    r"(\w+)\+sentinel://([^/?#]*@)?([^/?#@]+)/([\w.-]+)((?:[/?].*)?)", re.IGNORECASE
)
_FLAGS = dict.fromkeys(("1", "t", "true", "y", "yes", "on", "enabled"), True)
_FLAGS |= dict.fromkeys(("0", "f", "false", "n", "no", "off", "disabled"), False)


class ServerUrl(NamedTuple):
    address: str
    """The URL without its user, password and options."""
    options: dict[str, Any]
    """The client's arguments that `address` does not give."""
    sentinels: tuple[tuple[str, int], ...] = ()
    service: str = ""
    """The name by which the sentinels know the primary."""


class _Kind(NamedTuple):
    wanted: str
    parse: Callable[[str], Any]
    accepts: Callable[[Any], bool] = lambda value: True


_TEXT = _Kind("text", str)
_FLAG = _Kind("true or false", lambda text: _FLAGS[text.lower()])
_COUNT = _Kind("a whole number", int, lambda number: number >= 0)
_SECONDS = _Kind("a positive number of seconds", float, lambda seconds: 0 < seconds < math.inf)
_FILE = _Kind("a file that exists", os.path.expanduser, os.path.isfile)
_OPTIONS = {
    "db": _COUNT,
    "username": _TEXT,
    "password": _TEXT,
    "sentinel_username": _TEXT,
    "sentinel_password": _TEXT,
    "client_name": _TEXT,
    "lib_name": _TEXT,
    "lib_version": _TEXT,
    "protocol": _Kind("2 or 3", int, lambda number: number in (2, 3)),
    "socket_timeout": _SECONDS,
    "socket_connect_timeout": _SECONDS,
    "socket_keepalive": _FLAG,
    "retry_on_timeout": _FLAG,
    "max_connections": _COUNT,
    "health_check_interval": _COUNT,
    "ssl_ca_certs": _FILE,
    "ssl_ca_path": _Kind("a folder that exists", os.path.expanduser, os.path.isdir),
    "ssl_ca_data": _TEXT,
    "ssl_certfile": _FILE,
    "ssl_keyfile": _FILE,
    "ssl_password": _TEXT,
    "ssl_ciphers": _TEXT,
    "ssl_check_hostname": _FLAG,
    "ssl_cert_reqs": _Kind(
        "required, optional or none", str, lambda text: text in ("required", "optional", "none")
    ),
}


def parse_url(url: str) -> ServerUrl:
    if not (found := isinstance(url, str) and _SENTINEL_URL.fullmatch(url.strip())):
        server = _parse_server(url)
        if any(name.startswith("sentinel_") for name in server.options):
            raise InvalidArgumentError("The storage URL has Sentinel options, but no +sentinel.")
        return server
    scheme, login, hosts, service, rest = found.groups("")
    servers = [_parse_server(f"{scheme}://{login}{host}{rest}") for host in hosts.split(",")]
    places = [urllib.parse.urlsplit(server.address) for server in servers]
    options = {"db": int(places[0].path.strip("/") or 0)} | servers[0].options
    sentinels = tuple((place.hostname or "", place.port or _SENTINEL_PORT) for place in places)
    address = f"{scheme.lower()}+sentinel://{hosts}/{service}{places[0].path}"
    return ServerUrl(address, options | {"ssl": scheme.lower() in _TLS}, sentinels, service)


def _parse_server(url: str) -> ServerUrl:
    try:
        parts = urllib.parse.urlsplit(url.strip())
        query = urllib.parse.parse_qsl(parts.query, keep_blank_values=True, strict_parsing=True)
        is_valid = _is_located(parts) and all(name in _OPTIONS for name, _ in query)
    except (AttributeError, TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise InvalidArgumentError(
            "The storage URL is not of the form SCHEME://[user:password@]host[:port][/db] or "
            "SCHEME+sentinel://[user:password@]host[:port][,host...]/service[/db], "
            f"with SCHEME one of {', '.join(_SCHEMES)}, or it has an unknown option. "
            f"Percent-encode any of /?#@ in a password. The options are {', '.join(_OPTIONS)}."
        )
    options = {name: _parse_option(name, text) for name, text in query}
    if len(options) < len(query):
        raise InvalidArgumentError("The storage URL gives an option twice.")
    for name, text in (("username", parts.username), ("password", parts.password)):
        if text:
            options[name] = urllib.parse.unquote(text)
    if parts.scheme in _TLS:
        options.setdefault("ssl_check_hostname", True)
        _check_tls(options)
    elif any(name.startswith("ssl_") for name in options):
        raise InvalidArgumentError(
            "The storage URL has TLS options, so use valkeys:// or rediss://."
        )
    path = "" if "db" in options and parts.scheme != "unix" else parts.path
    return ServerUrl(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}", options)


def _is_located(parts: urllib.parse.SplitResult) -> bool:
    if parts.scheme == "unix":
        return bool(parts.path) and not parts.netloc.rpartition("@")[2] and not parts.fragment
    # An "@" after the host means that an unescaped password has cut the address short.
    return (
        parts.scheme in _SCHEMES
        and re.fullmatch(r"[\w.:%-]+", parts.hostname or "") is not None
        and parts.port != 0
        and re.fullmatch(r"(/[0-9]*/?)?", parts.path) is not None
        and "@" not in parts.query
        and not parts.fragment
    )


def _check_tls(options: dict[str, Any]) -> None:
    """The client loads the files only once a server has answered."""
    if options["ssl_check_hostname"] and options.get("ssl_cert_reqs") == "none":
        raise InvalidArgumentError("ssl_cert_reqs=none also needs ssl_check_hostname=false.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if any(trusted := [options.get(f"ssl_ca_{name}") for name in ("certs", "path", "data")]):
            context.load_verify_locations(*trusted)
        if "ssl_certfile" in options or "ssl_keyfile" in options:
            own = options.get("ssl_certfile", ""), options.get("ssl_keyfile")
            context.load_cert_chain(*own, options.get("ssl_password", ""))
        context.set_ciphers(options.get("ssl_ciphers", "DEFAULT"))
    except (OSError, TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"The storage URL's certificates, key or ciphers cannot be loaded: {error}"
        ) from None


def _parse_option(name: str, text: str) -> Any:
    kind = _OPTIONS[name]
    try:
        if kind.accepts(value := kind.parse(text)):
            return value
    except (KeyError, ValueError):
        pass
    raise InvalidArgumentError(f"In the storage URL, {name} must be {kind.wanted}.")
