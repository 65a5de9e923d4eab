"""A stand-in for the Hub on this machine, so that tests can use the real client."""

import base64
import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api

COMMIT = "1" * 40
_API = re.compile(r"/api/\w+/owner/name/(revision|tree)/([^/]+)/?")
_FILE = re.compile(r"(?:/datasets)?/owner/name/resolve/\w+/(.+)")


class _Handler(BaseHTTPRequestHandler):
    """Serves `files` as `owner/name`. As on the Hub, a `refusal` covers the files and not their list."""

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if not hub.exists:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if path == "/api/models/owner/name":
            path += "/revision/main"
        if file := _FILE.fullmatch(path):
            if hub.refusal:
                return self.answer(*hub.refusal)
            hub.fetched.add(name := file[1])
            headers = {"X-Repo-Commit": hub.commit, "ETag": _digest(hub.files[name])}
            return self.answer(200, headers, hub.files[name], cut_off=name == hub.cut_off)
        if not (api := _API.fullmatch(path)):
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if api[2] not in ("main", hub.commit):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        tree = [
            {"type": "file", "path": name, "size": len(data), "oid": _digest(data)}
            | ({"lfs": _pointer(data)} if data in hub.large.values() else {})
            for name, data in hub.files.items()
        ]
        content = (
            tree if api[1] == "tree" else {"id": "owner/name", "sha": hub.commit, "private": hub.private}
        )
        return self.answer(200, {}, json.dumps(content).encode())

    do_HEAD = do_GET

    def do_POST(self):
        """Takes a commit as the Hub does: small files in it, and large ones beforehand by git-lfs."""
        hub, path = self.server, urlsplit(self.path).path
        body, reply = self.rfile.read(int(self.headers["Content-Length"])), {}
        hub.received.append(body)
        if hub.refusal:
            return self.answer(*hub.refusal)
        if path == "/api/repos/create":
            request = json.loads(body)
            if hub.exists:
                return self.answer(409, {})
            hub.exists, hub.private = True, request.get("private") or request.get("visibility") == "private"
            reply = {"url": f"{hub.url}/owner/name"}
        elif path == "/api/models/owner/name/preupload/main":
            names = [each["path"] for each in json.loads(body)["files"]]
            modes = {name: "lfs" if name.endswith((".safetensors", ".gz")) else "regular" for name in names}
            reply = {
                "files": [{"path": name, "uploadMode": modes[name], "shouldIgnore": False} for name in names]
            }
        elif path == "/owner/name.git/info/lfs/objects/batch":
            objects = json.loads(body)["objects"]
            upload = [{"actions": {"upload": {"href": f"{hub.url}/{each['oid']}"}}} for each in objects]
            reply = {"objects": [each | action for each, action in zip(objects, upload, strict=True)]}
        elif path == "/api/models/owner/name/commit/main":
            for line in map(json.loads, body.splitlines()):
                self.apply(line["key"], line["value"])
            hub.commit = _digest(hub.commit.encode())
            reply = {"commitOid": hub.commit, "commitUrl": f"{hub.url}/owner/name/commit/{hub.commit}"}
        elif path != "/api/validate-yaml":
            return self.answer(404, {})
        return self.answer(200, {}, json.dumps(reply).encode())

    def do_PUT(self):
        self.server.large[self.path[1:]] = self.rfile.read(int(self.headers["Content-Length"]))
        self.answer(200, {})

    def apply(self, kind, change):
        files = self.server.files
        if kind == "file":
            files[change["path"]] = base64.b64decode(change["content"])
        elif kind == "lfsFile":
            files[change["path"]] = self.server.large[change["oid"]]
        elif kind == "deletedFile":
            del files[change["path"]]

    def answer(self, status, headers, body=b"", cut_off=False):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if cut_off else body)

    def log_message(self, *_):
        pass


def _digest(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def _pointer(data):
    return {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}


def _only_loopback(look_up, host, *rest, **options):
    if host != "127.0.0.1":
        pytest.fail(f"A request was about to go to {host}.")
    return look_up(host, *rest, **options)


@contextmanager
def local_hub(monkeypatch, cache):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.files, hub.fetched, hub.refusal, hub.cut_off = {}, set(), None, None
        hub.exists, hub.private, hub.commit, hub.large, hub.received = True, False, COMMIT, {}, []
        hub.url = url = f"http://127.0.0.1:{hub.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_XET": True,  # Xet has its own client, and its own servers.
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(socket, "getaddrinfo", partial(_only_loopback, socket.getaddrinfo))
        monkeypatch.setattr("time.sleep", lambda _: None)  # The client waits between its tries.
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()
