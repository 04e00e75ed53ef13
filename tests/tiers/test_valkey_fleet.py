"""A real cluster and real sentinels, on loopback."""

import contextlib
import socket
import sys
import time

import pytest

from kvjax.errors import InvalidArgumentError, StorageError
from kvjax.tiers.valkey import ValkeyStorage
from kvjax.tiers.valkey_url import parse_url
from tests.support.ports import reserved_port
from tests.support.simulation import tiny_plan
from tests.support.tiered_ops import TieredOps
from tests.support.valkey_server import Server

valkey = pytest.importorskip("valkey")
PROMPT = list(range(61))
KEYS = [f"{n:064x}" for n in range(30)]
LOGIN = ["--requirepass", "s3cret", "--masterauth", "s3cret", "--repl-diskless-sync-delay", 0]


def eventually(condition):
    deadline = time.monotonic() + 60
    while True:
        with contextlib.suppress(StorageError, valkey.ValkeyError):
            if condition():
                return
        assert time.monotonic() < deadline
        time.sleep(0.05)


def admin(server):
    return valkey.Valkey("127.0.0.1", server.port, password="s3cret", decode_responses=True)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start(stack, tmp_path_factory):
    return lambda *options, **more: stack.enter_context(
        Server(tmp_path_factory.mktemp("server"), *options, **more)
    )


@pytest.fixture
def cluster(stack, start):
    buses = [stack.enter_context(reserved_port()) for _ in range(3)]
    options = [*LOGIN, "--cluster-enabled", "yes", "--cluster-announce-ip", "127.0.0.1"]
    nodes = [start(*options, "--cluster-port", bus) for bus in buses]
    for index, node in enumerate(nodes):
        admin(node).execute_command("CLUSTER", "ADDSLOTS", *range(index, 2**14, 3))
        admin(node).execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, buses[0])
    for node in nodes:
        eventually(lambda node=node: "state:ok" in admin(node).execute_command("CLUSTER", "INFO"))
    return nodes


def url_of(node):
    return f"valkey://:s3cret@127.0.0.1:{node.port}"


def replica_at(url):
    return TieredOps(tiny_plan(), {"storage": url, "prefetch_policy": "wait_complete"})


def test_replicas_share_pages_through_any_node_of_a_cluster(cluster):
    writer, reader = replica_at(url_of(cluster[0])), replica_at(url_of(cluster[2]))
    writer.serve(PROMPT)
    writer.flush()
    sizes = [admin(node).dbsize() for node in cluster]
    assert (sum(sizes), min(sizes) > 0) == (15, True)
    assert reader.hit(PROMPT) == 60
    reader.tiers.purge(reader.device, PROMPT, keep=40)
    assert sum(admin(node).dbsize() for node in cluster) == 10
    for sim in writer, reader:
        assert sim.tier_stats.storage_errors == 0
        sim.drain()


def test_a_cluster_is_found_late_and_outlives_a_node(cluster):
    cluster[0].kill()
    store = ValkeyStorage(url_of(cluster[0]), timeout=1)
    cluster[0].start()
    eventually(lambda: store.batch_set(KEYS, [b"x"] * 30) or store.batch_get(KEYS) == [b"x"] * 30)
    cluster[1].kill()
    with pytest.raises(StorageError) as failure:
        store.batch_set(KEYS, [b"private"] * 30)
    assert not any(word in str(failure.value) for word in ("private", "s3cret"))
    cluster[1].start()
    eventually(lambda: store.batch_set(KEYS, [b"y"] * 30) or store.batch_get(KEYS) == [b"y"] * 30)
    store.clear()
    assert [admin(node).dbsize() for node in cluster] == [0, 0, 0]
    store.close()


def test_pages_are_stored_and_fetched_across_a_sentinel_failover(start):
    primary = start(*LOGIN)
    standby = start(*LOGIN, "--replicaof", "127.0.0.1", primary.port)
    eventually(lambda: admin(standby).info()["master_link_status"] == "up")
    config = [
        "requirepass other",
        f"sentinel monitor pages 127.0.0.1 {primary.port} 1",
        "sentinel auth-pass pages s3cret",
        "sentinel down-after-milliseconds pages 500",
        "sentinel failover-timeout pages 2000",
    ]
    sentinel = start("--sentinel", config="\n".join(config))
    gone = start()
    gone.kill()
    hosts = f"127.0.0.1:{gone.port},127.0.0.1:{sentinel.port}"
    url = f"valkey+sentinel://:s3cret@{hosts}/pages?sentinel_password=other"
    writer = replica_at(url)
    writer.serve(PROMPT[:41])
    writer.flush()
    eventually(lambda: admin(standby).dbsize() == admin(primary).dbsize() > 0)
    watcher = valkey.Valkey("127.0.0.1", sentinel.port, password="other")
    eventually(
        lambda: [s["master-link-status"] for s in watcher.sentinel_slaves("pages")] == ["ok"]
    )
    primary.kill()
    eventually(lambda: watcher.sentinel_master("pages")["port"] == standby.port)
    writer.serve(PROMPT)
    writer.flush()
    reader = replica_at(url)
    assert reader.hit(PROMPT) == 60
    for sim in writer, reader:
        sim.drain()
    for wrong, reason in [("/pages", "no service named 'typo'"), ("=other", "Sentinel.*password")]:
        with pytest.raises(StorageError, match=reason):
            ValkeyStorage(url.replace(wrong, f"{wrong[0]}typo"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can hold a port for a server")
def test_a_server_that_is_down_keeps_its_port(server):
    server.kill()
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(("127.0.0.1", server.port))
    server.start()
    assert valkey.Valkey.from_url(server.url).ping()


def test_sentinel_urls():
    url = parse_url("Valkeys+Sentinel://me:s3cret@a,[::1]:7/pages/2?sentinel_password=other")
    assert (url.address, url.service) == ("valkeys+sentinel://a,[::1]:7/pages/2", "pages")
    assert url.sentinels == (("a", 26379), ("::1", 7))
    assert {"db": 2, "ssl": True, "username": "me"}.items() <= url.options.items()
    for bad in (
        "valkey+sentinel://a",
        "valkey+sentinel://a,/pages",
        "valkey://a?sentinel_password=x",
    ):
        with pytest.raises(InvalidArgumentError, match=r"\+sentinel"):
            parse_url(bad)
