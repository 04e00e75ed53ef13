import shutil
import socket
import subprocess
import sys
import traceback

import pytest

import kvjax
from kvjax.errors import InvalidArgumentError, StorageError, UnsupportedError
from kvjax.tiers.storage import DatedKey
from kvjax.tiers.valkey import ValkeyStorage
from tests.support.simulation import tiny_plan
from tests.support.tiered_ops import TieredOps
from tests.support.valkey_server import Server

valkey = pytest.importorskip("valkey")
KEY = "a" * 64
SPEC = kvjax.ModelSpec.dense(num_layers=1, num_kv_heads=1, head_dim=64, context_len=512)


def test_clear_leaves_other_keys(server):
    other, store = valkey.Valkey.from_url(server.url), ValkeyStorage(server.url)
    other.set("theirs", "1")
    store.set(KEY, b"x")
    store.clear()
    assert other.keys() == [b"theirs"]


def test_passwords_work_and_are_never_shown(tmp_path):
    with Server(tmp_path, "--requirepass", "s3cret/#") as server:
        store = ValkeyStorage(f"redis://:s3cret%2F%23@127.0.0.1:{server.port}/1")
        store.set(KEY, b"x")
        assert store.get(KEY) == b"x"
        assert repr(store) == f"ValkeyStorage('redis://127.0.0.1:{server.port}/1')"
        with pytest.raises(StorageError, match="password") as refusal:
            ValkeyStorage(f"{server.url}?password=s3cret")
        assert "s3cret" not in "".join(
            traceback.format_exception(refusal.value.with_traceback(None))
        )


@pytest.mark.parametrize(
    "url",
    [
        "http://:s3cret@127.0.0.1",
        "valkey://:s3cret/x@127.0.0.1",
        "valkey://user:s3cret#@127.0.0.1",
        "valkey://127.0.0.1:s3cret",
        "valkey://127.0.0.1?s3cret=1",
        "valkey://",
        "valkey://127.0.0.1:0",
        "valkey://127.0.0.1/s3cret",
        "valkey://127.0.0.1?s3cret",
        "valkey://127.0.0.1?decode_responses=1",
        "valkey://127.0.0.1?password=s3cret#1",
        "valkey://127.0.0.1,127.0.0.2",
        "unix://s3cret/socket",
    ],
)
def test_bad_urls_are_refused_without_being_quoted(url):
    with pytest.raises(InvalidArgumentError, match="not of the form") as refusal:
        ValkeyStorage(url)
    assert "s3cret" not in "".join(traceback.format_exception(refusal.value))


def test_tls_checks_the_certificate_and_its_name(tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    cert, secret = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", secret, "-out", cert]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    tls = ["--tls-cert-file", cert, "--tls-key-file", secret, "--tls-auth-clients", "no"]
    with Server(tmp_path, *tls, tls=True) as server:
        store = ValkeyStorage(f"valkeys://127.0.0.1:{server.port}?ssl_ca_certs={cert}")
        store.set(KEY, b"x")
        assert store.get(KEY) == b"x"
        for place in f"127.0.0.1:{server.port}", f"localhost:{server.port}?ssl_ca_certs={cert}":
            for scheme in "valkeys", "REDISS", " Valkeys":
                with pytest.raises(StorageError, match="certificate"):
                    ValkeyStorage(f"{scheme}://{place}")


def test_a_late_reply_is_not_taken_for_the_next_one(server):
    store = ValkeyStorage(server.url, timeout=0.3)
    store.batch_set([KEY, "b" * 64], [b"first", b"second"])
    server.freeze()
    with pytest.raises(StorageError, match="Timeout"):
        store.get(KEY)
    server.thaw()
    assert store.get("b" * 64) == b"second"


def test_a_full_server_is_an_error_that_does_not_quote_the_value(tmp_path):
    with Server(tmp_path, "--maxmemory", 1) as server:
        with pytest.raises(StorageError, match="maxmemory") as refusal:
            ValkeyStorage(server.url).set(KEY, b"private")
        assert "private" not in str(refusal.value)


def test_without_the_client_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "valkey", None)
    with pytest.raises(UnsupportedError, match="pip install valkey"):
        ValkeyStorage("valkey://127.0.0.1")


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("valkey://127.0.0.1:1?db=s3cret", "db must be a whole number"),
        ("valkey://127.0.0.1:1?socket_timeout=-1", "socket_timeout must be"),
        ("valkey://127.0.0.1:1?protocol=9", "2 or 3"),
        ("valkey://127.0.0.1:1?db=1&db=2", "twice"),
        ("valkey://127.0.0.1:1?ssl_check_hostname=1", "use valkeys://"),
        ("valkeys://127.0.0.1:1?ssl_check_hostname=", "true or false"),
        ("valkeys://127.0.0.1:1?ssl_ca_certs=s3cret.pem", "a file that exists"),
        ("valkeys://127.0.0.1:1?ssl_cert_reqs=none", "also needs"),
        (f"valkeys://127.0.0.1:1?ssl_ca_certs={__file__}", "cannot be loaded"),
        (f"valkeys://127.0.0.1:1?ssl_keyfile={__file__}&ssl_password=s3cret", "cannot be loaded"),
        ("unix:///nonexistent.sock?socket_keepalive=1", "do not fit"),
    ],
)
def test_bad_options_are_refused_even_with_the_server_down(url, reason):
    with pytest.raises(InvalidArgumentError, match=reason) as refusal:
        ValkeyStorage(url)
    assert "s3cret" not in "".join(traceback.format_exception(refusal.value))


LONG_PASSWORD = "s3cret" * 40  # A server that echoes it cuts it short.


@pytest.mark.parametrize(
    ("options", "url", "reason"),
    [
        (["--requirepass", "other"], f"valkey://:{LONG_PASSWORD}@HOST", "password"),
        (["--requirepass", "other"], f"valkey://me:{LONG_PASSWORD}@HOST?protocol=3", "password"),
        (["--requirepass", "other"], "valkey://HOST", "Authentication required"),
        ([], f"valkey://:{LONG_PASSWORD}@HOST", "password, or none"),
        (["--rename-command", "AUTH", ""], f"valkey://:{LONG_PASSWORD}@HOST", "refused the login"),
        ([], "valkey://HOST/99", "no such database"),
        (
            ["--user", "me", "on", ">s3cret", "+@all", "~mine:*"],
            "valkey://me:s3cret@HOST",
            "permis",
        ),
    ],
    ids=["wrong", "wrong, RESP3", "missing", "unwanted", "echoed", "database", "keys"],
)
def test_a_server_that_refuses_is_an_error_at_set_up(tmp_path, options, url, reason):
    with Server(tmp_path, *options) as server:
        url = url.replace("HOST", f"127.0.0.1:{server.port}")
        with pytest.raises(StorageError, match=reason) as refusal:
            TieredOps(tiny_plan(), {"storage": url})
    assert "s3cret" not in "".join(traceback.format_exception(refusal.value))


def test_an_unknown_host_is_an_error_but_a_silent_name_server_is_not(monkeypatch):
    def resolve(*_):
        raise socket.gaierror(code, "no answer")

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    code = socket.EAI_NONAME
    with pytest.raises(StorageError, match="Cannot use the server"):
        ValkeyStorage("valkey://localhost:1")
    code = socket.EAI_AGAIN
    ValkeyStorage("valkey://localhost:1")


def test_a_server_that_is_down_at_set_up_is_a_counted_miss(server, caplog):
    server.kill()
    sim = TieredOps(tiny_plan(), {"storage": server.url, "prefetch_policy": "wait_complete"})
    assert "is down" in caplog.text
    assert sim.hit(list(range(41))) == 0
    sim.flush()
    assert sim.tier_stats.storage_errors > 0
    server.start()
    sim.serve(list(range(41)))
    sim.flush()
    sim.restart()
    assert sim.hit(list(range(41))) == 40
    sim.drain()


def test_a_demoted_primary_is_read_from_but_not_held_on_to(server):
    store, admin = ValkeyStorage(server.url), valkey.Valkey.from_url(server.url)
    store.set(KEY, b"x")
    admin.replicaof("127.0.0.1", server.port)
    assert (store.exists(KEY), store.get(KEY)) == (True, b"x")
    before = {client["id"] for client in admin.client_list()}
    with pytest.raises(StorageError, match="read only"):
        store.set(KEY, b"y")
    admin.replicaof("no", "one")
    store.set(KEY, b"y")
    assert {client["id"] for client in admin.client_list()} - before


def page(prompt, column):
    return DatedKey(f"{prompt:032x}{column:032x}", 1000 * (prompt + 1) - column)


def fill(store, prompts, length=20):
    """Write prompts as the tiers do, and return which pages of each are there."""
    for prompt in prompts:
        for start in range(0, length, 4):
            keys = [page(prompt, column) for column in range(start, start + 4)]
            store.batch_set(keys, [bytes(30_000)] * 4)
    return [store.batch_exists([page(p, c) for c in range(length)]) for p in prompts]


@pytest.mark.parametrize("policy", ["allkeys-lru", "noeviction"])
def test_a_full_server_loses_the_ends_of_the_oldest_prefixes(tmp_path, policy):
    with Server(tmp_path, "--maxmemory", "5mb", "--maxmemory-policy", policy) as server:
        store = ValkeyStorage(server.url)
        present = [flag for flags in fill(store, range(20))[::-1] for flag in flags]
        assert 80 < sum(present) < 160
        assert present == sorted(present, reverse=True)
        (longer_than_the_store,) = fill(store, [30], length=300)
        assert 80 < sum(longer_than_the_store) < 160
        assert longer_than_the_store == sorted(longer_than_the_store, reverse=True)
        assert valkey.Valkey.from_url(server.url).info("stats")["evicted_keys"] == 0


def test_a_full_server_keeps_the_prefix_that_every_request_uses(tmp_path):
    with Server(tmp_path, "--maxmemory-policy", "allkeys-lru") as server:
        admin = valkey.Valkey.from_url(server.url)
        admin.config_set("maxmemory", 2 << 20)
        plan = kvjax.plan(SPEC, max_total_tokens=512, kv_dtype="float32", max_running_requests=2)
        sim = TieredOps(plan, {"storage": server.url, "prefetch_policy": "wait_complete"})
        for n in range(15):
            sim.serve(prompt := [7] * 64 + [100 + n] * 321)
            sim.flush()
        assert 24 < admin.dbsize() < 200
        sim.restart()
        assert sim.hit(prompt) == 384
        sim.drain()


@pytest.mark.parametrize("name", ["kvjax:v1:{:064x}", "theirs:{}"], ids=["undated", "foreign"])
def test_stale_values_do_not_keep_a_server_full(tmp_path, name):
    with Server(tmp_path, "--maxmemory", "5mb", "--maxmemory-policy", "allkeys-lru") as server:
        admin = valkey.Valkey.from_url(server.url)
        for n in range(200):
            admin.set(name.format(10**70 + n), bytes(30_000))
        assert all(fill(ValkeyStorage(server.url), range(20))[-1])


@pytest.mark.parametrize("barred", ["-info", "-@sortedset"])
def test_a_user_who_may_not_keep_the_order_can_still_write(tmp_path, caplog, barred):
    with Server(tmp_path, "--user", "me", "on", ">pw", "+@all", barred, "~*") as server:
        store = ValkeyStorage(f"valkey://me:pw@127.0.0.1:{server.port}")
        assert fill(store, [0]) == [[True] * 20]
        assert caplog.text.count("is left to evict") == 1
        assert valkey.Valkey.from_url(server.url).dbsize() == 20
