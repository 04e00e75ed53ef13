"""A real Valkey or Redis server on loopback, which a test can kill, freeze and bring back."""

import contextlib
import re
import shutil
import signal
import subprocess
import time

import pytest

from tests.support.ports import reserved_port


class Server:
    def __init__(self, folder, *options, tls=False, config=""):
        pytest.importorskip("valkey")
        program = shutil.which("valkey-server") or shutil.which("redis-server")
        if not program:
            pytest.skip("neither valkey-server nor redis-server is installed")
        self._held = contextlib.ExitStack()
        self.port = self._held.enter_context(reserved_port())
        self.url = f"valkey://127.0.0.1:{self.port}"
        ports = ["--port", "0", "--tls-port"] if tls else ["--port"]
        self._log = folder / "server.log"
        (folder / "server.conf").write_text(config)
        self._command = [program, str(folder / "server.conf"), "--bind", "127.0.0.1"]
        self._command += [*ports, str(self.port), "--save", ""]
        self._command += ["--dir", str(folder), "--logfile", str(self._log), *map(str, options)]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self._held.close()

    def start(self):
        self._log.write_text("")
        self._process = subprocess.Popen(self._command)
        while not re.search("Ready to accept|Sentinel ID", self._log.read_text()):
            assert self._process.poll() is None, self._log.read_text()
            time.sleep(0.005)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)
