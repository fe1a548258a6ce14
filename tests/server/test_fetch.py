"""Names go to a table, and every connection to a loopback server, whatever the guard decides."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import httpx2
import pytest

from mlx_minimax_m3.server import body, media
from mlx_minimax_m3.server.fetch import Fetcher, is_public
from tests.support.scripted import serving
from tests.support.wire import CHAT, picture, showing

PUBLIC = "100.128.0.1"
NAMES = {
    "public.test": [PUBLIC],
    "private.test": ["10.0.0.1"],
    "both.test": [PUBLIC, "127.0.0.1"],
    "127.0.0.1": ["127.0.0.1"],
}


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        _, route, rest = self.path.split("/", 2)
        moved = {"to": unquote(rest), "loop": "/loop/"}.get(route)
        self.send_response(302 if moved else 404 if route == "missing" else 200)
        if moved:
            self.send_header("Location", moved)
        self.end_headers()
        if route == "stall":
            self.rfile.read(1)
        elif not moved:
            self.wfile.write(bytes(20_000) if route == "large" else picture("blue"))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def network(scripted):
    site, asked, backend = ThreadingHTTPServer(("127.0.0.1", 0), Site), [], scripted()

    class Loopback(httpx2.AsyncHTTPTransport):
        async def handle_async_request(self, request):
            asked.append((request.url.host, request.headers["host"], request.extensions["sni_hostname"]))
            request.url = request.url.copy_with(scheme="http", host="127.0.0.1", port=site.server_port)
            return await super().handle_async_request(request)

    def resolve(host):
        if host not in NAMES:
            raise OSError("no such name")
        return NAMES[host]

    def post(*urls):
        asked.clear()
        return http.post(CHAT, json={"messages": [message for url in urls for message in showing(url)]})

    threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
    with (
        site,
        serving(lambda: backend, fetcher=Fetcher(resolve, Loopback)) as server,
        httpx2.Client(base_url=server.url, trust_env=False) as http,
    ):
        yield SimpleNamespace(post=post, asked=asked, backend=backend)
        site.shutdown()


def test_a_public_url_is_fetched_once_from_the_address_that_was_checked(network):
    assert network.post(*["https://public.test:8443/picture/"] * 2).status_code == 200
    assert network.asked == [(PUBLIC, "public.test:8443", "public.test")]
    assert [one.media.frames[0, 0, 0].tolist() for one in network.backend.requests[-1].prompt.media] == [
        [0, 0, 255]
    ] * 2


def test_redirects_are_followed(network):
    assert network.post("http://public.test/to//picture/").status_code == 200
    assert len(network.asked) == 2


@pytest.mark.parametrize("host", ["private.test", "both.test", "127.0.0.1"])
def test_private_addresses_are_never_asked(network, host):
    assert "private addresses" in network.post(f"http://{host}/picture/").text
    assert network.asked == []
    assert "private addresses" in network.post(f"http://public.test/to/http://{host}/picture/").text
    assert [address for address, *_ in network.asked] == [PUBLIC]


@pytest.mark.parametrize(
    ("url", "mention"),
    [
        ("http://public.test/loop/", "redirects"),
        ("http://public.test/missing/", "404"),
        ("http://public.test/to/ftp://public.test/a", "http or https"),
        ("http://unknown.test/picture/", "could not be fetched"),
        ("http://public.test:x/", "could not be fetched"),
    ],
)
def test_failures_are_the_requests_own(network, url, mention):
    response = network.post(url)
    assert response.status_code == 400 and mention in response.text


def test_limits_on_size_and_time(network, monkeypatch):
    monkeypatch.setattr(body, "MAX_BYTES", 10_000)
    assert network.post("http://public.test/large/").status_code == 413
    monkeypatch.setattr(media, "MAX_FETCH_SECONDS", 0.1)
    assert "took over" in network.post("http://public.test/stall/").text


def test_which_addresses_are_public():
    private = (
        "0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.2 169.254.1.1 172.16.0.1 192.168.0.1 224.0.0.1 255.255.255.255"
    )
    private += (
        " :: ::1 fe80::1 fd00::1 fec0::1 ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1::"
    )
    assert [address for address in private.split() if is_public(address)] == []
    assert all(map(is_public, [PUBLIC, f"::ffff:{PUBLIC}", f"64:ff9b::{PUBLIC}", "2a00::1"]))
