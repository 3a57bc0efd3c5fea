"""A Hugging Face Hub on loopback, which serves the files of one machine's hub cache."""

import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

COMMIT = "c0ffee" + "0" * 34


def snapshot(cache, repo):
    """The folder in which `huggingface_hub` would have put the repository's files."""
    folder = cache / f"models--{repo.replace('/', '--')}" / "snapshots" / COMMIT
    folder.mkdir(parents=True, exist_ok=True)
    return folder


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        hub = self.server
        hub.requests.append((self.path, dict(self.headers)))
        route = re.fullmatch(r"(/cdn)?/(.*)/resolve/(\w+)/(.*)", unquote(self.path))
        is_stored, repo, commit, name = route.groups()
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        fault = hub.faults.get(repo)
        if fault == "silent" or (fault == "stalls" and last):
            return hub.is_closing.wait()
        if fault == "gated" or commit != COMMIT or (fault == "breaks" and last):
            return self.answer(401)
        if not is_stored:
            return self.answer(302, Location=f"/cdn{self.path}")
        with open(snapshot(hub.cache, repo) / name, "rb") as file:
            file.seek(first)
            data = file.read(last + 1 - first)
        self.answer(206, data[::-1] if fault == "lies" else data)


@contextmanager
def serving(cache):
    """`faults` says, by repository, how it misbehaves. `requests` has each path and its headers."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False) as hub:
        hub.request_queue_size = 128
        hub.server_bind()
        hub.server_activate()
        hub.cache, hub.faults, hub.requests, hub.is_closing = cache, {}, [], threading.Event()
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.is_closing.set()
            hub.shutdown()
