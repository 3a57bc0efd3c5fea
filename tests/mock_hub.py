"""A Hugging Face Hub on loopback, which serves the files of one machine's hub cache."""

import re
import select
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34


def snapshot(cache, repo):
    """The folder in which `huggingface_hub` would have put the repository's files."""
    folder = cache / f"models--{repo.replace('/', '--')}" / "snapshots" / COMMIT
    folder.mkdir(parents=True, exist_ok=True)
    return folder


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def setup(self):
        self.server.connections.append(self.client_address)
        super().setup()

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_CONNECT(self):
        """As a proxy, which leads only to loopback."""
        self.server.requests.append((self.path, dict(self.headers)))
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", int(self.path.split(":")[1]))) as far:
            self.answer(200)
            other = {far: self.connection, self.connection: far}
            while data := (source := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[source].sendall(data)

    def do_GET(self):
        hub = self.server
        hub.requests.append((self.path, dict(self.headers)))
        path = urlsplit(self.path).path  # A proxy gets the whole address.
        route = re.fullmatch(r"(/cdn)?/(.*)/resolve/(\w+)/(.*)", unquote(path))
        is_stored, repo, commit, name = route.groups()
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        fault = hub.faults.get(repo)
        self.close_connection = fault in ("hangs-up", "silent", "stalls")
        if fault == "silent" or (fault == "stalls" and last):
            return hub.is_closing.wait()
        if fault == "gated" or commit != COMMIT or (fault == "breaks" and last):
            return self.answer(401)
        if not is_stored:
            return self.answer(302, Location=f"/cdn{path}")
        with open(snapshot(hub.cache, repo) / name, "rb") as file:
            file.seek(first)
            data = file.read(last + 1 - first)
        self.answer(206, data[::-1] if fault == "lies" else data)


@contextmanager
def serving(cache, tls=None):
    """`faults` says, by repository, how it misbehaves. `requests` has each path and its headers."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False) as hub:
        hub.request_queue_size = 128
        hub.server_bind()
        hub.server_activate()
        hub.cache, hub.faults, hub.requests, hub.is_closing = cache, {}, [], threading.Event()
        hub.connections = []
        if tls:
            hub.socket = tls.wrap_socket(hub.socket, server_side=True)
        hub.url = f"http{'s' if tls else ''}://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.is_closing.set()
            hub.shutdown()
