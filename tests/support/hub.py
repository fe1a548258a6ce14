"""A stand-in for the Hugging Face hub on a loopback port, which can drop connections."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants


class Hub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        """Files by repository and revision."""
        self.downloads = []
        """The name of each file that was asked for whole."""
        self.drop = lambda path: False
        """Whether to hang up halfway through a reply."""

    def publish(self, repository, folder):
        """Make the files of `folder` the newest commit, and return its hash."""
        files = {str(p.relative_to(folder)): p.read_bytes() for p in sorted(folder.rglob("*")) if p.is_file()}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.commits[repository, commit] = self.commits[repository, "main"] = commit, files
        return commit


@contextmanager
def local_hub(cache):
    """Serve a `Hub`, and point this process and its children at it and at an empty `cache` folder."""
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        settings = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0"}
        for name, value in (settings | {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}).items():
            patch.setenv(name, value)
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        patch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        route = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path
        )
        repository, kind, revision, name = route.groups() if route else [None] * 4
        if (repository, revision or "main") not in self.server.commits:
            known = (repository, "main") in self.server.commits
            return self._send(404, b"", {"X-Error-Code": "RevisionNotFound" if known else "RepoNotFound"})
        commit, files = self.server.commits[repository, revision or "main"]
        if kind == "resolve":
            return self._send_file(name, files[name], commit)
        if kind == "tree":
            reply = [{"type": "file", "path": n, "size": len(d), "oid": _etag(d)} for n, d in files.items()]
        else:
            siblings = [{"rfilename": n, "size": len(d)} for n, d in files.items()]
            reply = {"id": repository, "sha": commit, "siblings": siblings}
        self._send(200, json.dumps(reply).encode(), {})

    do_HEAD = do_GET

    def log_message(self, *args):
        pass

    def _send_file(self, name, data, commit):
        headers = {"ETag": f'"{_etag(data)}"', "X-Repo-Commit": commit}
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            first, last = int(asked[1]), min(int(asked[2] or len(data)), len(data) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            return self._send(206, data[first : last + 1], headers)
        if self.command == "GET":
            self.server.downloads.append(name)
        self._send(200, data, headers)

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if self.server.drop(self.path) else body)


def _etag(data):
    return hashlib.sha256(data).hexdigest()
