import shutil
import subprocess
import sys
import traceback

import pytest

from kvjax.errors import InvalidArgumentError, StorageError, UnsupportedError
from kvjax.tiers.valkey import ValkeyStorage
from tests.support.valkey_server import Server

valkey = pytest.importorskip("valkey")
KEY = "a" * 64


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
            ValkeyStorage(f"{server.url}?password=s3cret").get(KEY)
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
            with pytest.raises(StorageError, match="certificate"):
                ValkeyStorage(f"valkeys://{place}").get(KEY)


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
