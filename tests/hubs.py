"""A stand-in for the Hub on this machine, so that tests can use the real client."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api

COMMIT = "1" * 40
_API = re.compile(r"/api/\w+/owner/name/(revision|tree)/([^/]+)")
_FILE = re.compile(r"(?:/datasets)?/owner/name/resolve/\w+/(.+)")


class _Handler(BaseHTTPRequestHandler):
    """Serves `files` as `owner/name`. As on the Hub, a `refusal` covers the files and not their list."""

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if file := _FILE.fullmatch(path):
            if hub.refusal:
                return self.answer(*hub.refusal)
            hub.fetched.add(name := file[1])
            headers = {"X-Repo-Commit": COMMIT, "ETag": _digest(hub.files[name])}
            return self.answer(200, headers, hub.files[name], cut_off=name == hub.cut_off)
        if not (api := _API.fullmatch(path)):
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if api[2] not in ("main", COMMIT):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        tree = [
            {"type": "file", "path": name, "size": len(data), "oid": _digest(data)}
            for name, data in hub.files.items()
        ]
        content = tree if api[1] == "tree" else {"id": "owner/name", "sha": COMMIT}
        return self.answer(200, {}, json.dumps(content).encode())

    do_HEAD = do_GET

    def answer(self, status, headers, body=b"", cut_off=False):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut_off else body)

    def log_message(self, *_):
        pass


def _digest(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def local_hub(monkeypatch, cache):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.files, hub.fetched, hub.refusal, hub.cut_off = {}, set(), None, None
        url = f"http://127.0.0.1:{hub.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("time.sleep", lambda _: None)  # The client waits between its tries.
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()
