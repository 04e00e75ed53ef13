"""Loading from the hub, against a mock of it on loopback."""

import hashlib
import http.server
import json
import threading
import time

import huggingface_hub.constants
import huggingface_hub.file_download
import huggingface_hub.utils
import pytest

import kvjax
from kvjax.cli import main
from kvjax.engine import Tokenizer, load_model, weight_version
from tests.support.tiny_models import save_checkpoint

NAME, OLD, NEW = "org/model", "a" * 40, "b" * 40
HELLO = [{"role": "user", "content": "w5"}]


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        revision, _, name = self.path.partition("/resolve/")[2].partition("/")
        commit = hub.refs.get(revision, revision)
        path = hub.commits[commit] / name if commit in hub.commits else None
        body = path.read_bytes() if path and path.is_file() else b""
        status = hub.failures.get(name, 200 if body else 404)
        hub.asked.append(name)
        if name == "config.json" and hub.push:
            hub.refs["main"] = hub.push
        if status is None:
            return  # The connection is closed with no answer.
        self.send_response(status)
        if status == 404 and not hub.is_mirror:
            self.send_header("X-Error-Code", "EntryNotFound" if path else "RevisionNotFound")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.refs, server.commits = {"main": OLD, "next": NEW}, {}
    server.failures, server.asked, server.push, server.is_mirror = {}, [], None, False
    for seed, commit in enumerate([OLD, NEW]):
        (tmp_path / commit).mkdir()
        server.commits[commit] = folder = save_checkpoint(tmp_path / commit, seed)
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 7 + seed}))
        (folder / "chat_template.jinja").write_text(f"w{10 + seed}")
    address = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
        # Before 1.0, this module has copies of some.
        monkeypatch.setattr(huggingface_hub.file_download, name, value, raising=False)
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(name, "127.0.0.1")
    monkeypatch.setattr(time, "sleep", lambda _: None)  # The client waits between its retries.
    close_session()
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()
    close_session()


def close_session():
    utils = huggingface_hub.utils
    (getattr(utils, "close_session", None) or utils.reset_sessions)()  # The latter before 1.0.


def load(source):
    tokenizer = Tokenizer(source)
    return weight_version(load_model(source)), tokenizer.stop_ids, tokenizer.encode_chat(HELLO)


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_hub_model_equals_its_folder(hub, is_mirror):
    hub.is_mirror = is_mirror
    assert load(NAME) == load(hub.commits[OLD])
    assert load(kvjax.ModelFiles(NAME, revision="next")) == load(hub.commits[NEW])
    assert kvjax.ModelSpec.from_hf(kvjax.ModelFiles(NAME, revision=NEW)).revision == NEW
    with pytest.raises(kvjax.ConfigError, match="404"):
        kvjax.ModelFiles(NAME, revision="absent")


def test_a_push_during_loading_mixes_no_revisions(hub):
    hub.push = NEW
    assert load(kvjax.ModelFiles(NAME)) == load(hub.commits[OLD])
    assert load(NAME) == load(hub.commits[NEW])


def test_the_command_takes_weights_and_tokenizer_from_one_revision(hub, capsys):
    def outputs(*arguments):
        options = ["--prompt", "w5", "--max-new-tokens", "4", "--json"]
        assert main(["generate", "--model", *map(str, arguments), *options]) == 0
        return json.loads(capsys.readouterr().out)["outputs"]

    hub.push = NEW
    old = outputs(hub.commits[OLD])
    assert outputs(NAME) == old
    assert outputs(NAME) != old
    assert outputs(NAME, "--revision", OLD) == old


@pytest.mark.parametrize("status", [401, 403, 429, 503, None])
@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "chat_template.jinja",
        "generation_config.json",
        "model.safetensors",
    ],
)
def test_a_hub_error_is_never_taken_for_an_absent_file(hub, name, status):
    hub.failures[name] = status
    with pytest.raises(kvjax.ConfigError, match=f" ?{name}.* hub .*{status or 'isconnected'}"):
        load(NAME)
    hub.failures.clear()
    assert load(NAME) == load(hub.commits[OLD])


def test_a_model_that_was_loaded_once_needs_no_hub(hub):
    first = load(NAME)
    hub.failures = dict.fromkeys(hub.asked, 503)
    hub.asked.clear()
    assert load(NAME) == first
    assert set(hub.asked) == {"config.json"}


def test_offline_mode_takes_the_cache_as_it_is(hub, monkeypatch):
    for path in hub.commits[OLD].iterdir():
        huggingface_hub.hf_hub_download(NAME, path.name)
    hub.asked.clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    close_session()
    assert load(NAME) == load(hub.commits[OLD])
    assert not hub.asked
