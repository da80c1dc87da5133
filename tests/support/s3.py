"""A real S3 server, MinIO, on loopback, and a proxy before it that can hold an upload in the middle."""

import contextlib
import os
import shutil
import socket
import subprocess
import threading
import urllib.request

import fsspec
import pytest

from tests.support.kit import wait_until

KEY, SECRET = "made-up-key", "made-up-secret-0123"
needs_s3 = [
    pytest.mark.slow,
    pytest.mark.sealed,
    pytest.mark.skipif(not shutil.which("minio"), reason="needs MinIO's server; see CONTRIBUTING.md"),
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.start()
        self.fs = fsspec.filesystem("s3", key=KEY, secret=SECRET, endpoint_url=self.url, use_listings_cache=False)
        self.fs.mkdir("bucket")

    def start(self):
        settings = {
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
        }
        command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{self.port}", self.folder]
        environment = {**os.environ, **settings, "HOME": str(self.folder.parent)}
        self.process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        wait_until(self._is_ready, 60)

    def _is_ready(self):
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{self.url}/minio/health/cluster"):
            return True

    def kill(self):
        self.process.kill()
        self.process.wait()

    def names(self, folder):
        return sorted(name.removeprefix(f"{folder}/") for name in self.fs.find(folder))


class Proxy:
    """Passes connections on to `port`. Of a request that begins with `hold`, only the start ever gets through."""

    def __init__(self, port, hold):
        self._listener, self._port, self._hold = socket.create_server(("127.0.0.1", 0)), port, hold
        self.url, self.is_holding = f"http://127.0.0.1:{self._listener.getsockname()[1]}", threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while client := self._listener.accept()[0]:
                server = socket.create_connection(("127.0.0.1", self._port))
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, target):
        room = None
        with contextlib.suppress(OSError), source:
            while data := source.recv(1024):
                room = 3 if data.startswith(self._hold) else room
                if room == 0:
                    self.is_holding.set()
                else:
                    target.sendall(data)
                    room = room and room - 1
            target.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


@pytest.fixture
def s3(tmp_path, monkeypatch, census):
    """An empty `s3://bucket`, for this process and those that it starts."""
    server = Server(tmp_path / "minio" / "data")
    for name, value in {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET, "ENDPOINT_URL": server.url}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    type(server.fs).clear_instance_cache()
    yield server
    server.kill()
