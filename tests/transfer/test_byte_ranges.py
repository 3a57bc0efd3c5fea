"""Connections to a hub are kept, with TLS and through a proxy too."""

import ssl
from urllib.error import HTTPError

import pytest

from remotedev.worker.transfer import byte_ranges

from .. import mock_hub
from ..support import run_command

DATA = bytes(range(256))


@pytest.fixture(params=["http", "https"])
def hub(request, tmp_path, monkeypatch):
    (mock_hub.snapshot(tmp_path, "org/model") / "file").write_bytes(DATA)
    tls, pem = None, str(tmp_path / "hub.pem")
    if request.param == "https":
        words = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=hub"
        words += " -addext subjectAltName=IP:127.0.0.1"
        run_command([*words.split(), "-keyout", pem, "-out", pem])
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(pem)
        monkeypatch.setattr(byte_ranges, "_tls", lambda: ssl.create_default_context(cafile=pem))
    monkeypatch.setattr(byte_ranges, "_IDLE_SECONDS", 600)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with mock_hub.serving(tmp_path, tls) as server:
        yield server


def read(reader, hub, offset):
    url = f"{hub.url}/org/model/resolve/{mock_hub.COMMIT}/file"
    assert reader.read(url, offset, 5, 60)[0] == DATA[offset : offset + 5]


def test_one_connection_serves_until_it_fails_or_is_idle(hub, monkeypatch):
    reader = byte_ranges.RangeReader()
    for offset in range(3):
        read(reader, hub, offset)
    assert len(hub.connections) == 1
    hub.faults["org/model"] = "gated"
    with pytest.raises(HTTPError, match="401"):
        read(reader, hub, 3)
    hub.faults.clear()
    with pytest.raises(ConnectionError, match="length"):
        read(reader, hub, len(DATA) - 2)
    read(reader, hub, 4)
    monkeypatch.setattr(byte_ranges, "_IDLE_SECONDS", -1)
    read(reader, hub, 5)
    assert len(hub.connections) == 4


def test_a_hub_that_hangs_up_after_each_answer(hub):
    hub.faults["org/model"], reader = "hangs-up", byte_ranges.RangeReader()
    for offset in range(3):
        read(reader, hub, offset)
    assert len(hub.connections) == 6


def test_a_proxy_is_used_and_its_password_goes_no_further(hub, monkeypatch):
    with mock_hub.serving(hub.cache) as proxy:
        monkeypatch.setenv(f"{hub.url.split(':')[0]}_proxy", proxy.url.replace("//", "//me:word@"))
        monkeypatch.setenv("no_proxy", "elsewhere")
        reader = byte_ranges.RangeReader()
        for offset in range(3):
            read(reader, hub, offset)
    assert len(proxy.connections) == 1
    assert all("Basic" in str(headers) for _, headers in proxy.requests)
    assert "Basic" not in str(hub.requests)
