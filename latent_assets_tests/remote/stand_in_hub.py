"""This server on loopback answers as the Hugging Face Hub does, for the dataset `owner/name`."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

ENTRIES_PER_PAGE = 1000
_ROUTE = re.compile(
    r"(?:/api)?/datasets/owner/name(?:/(revision|tree|resolve)/([^/]+)(?:/(.*))?)?",
)


class Hub(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs, self.requests, self.user_agents = {}, {}, [], set()
        self.fault = lambda path: None
        """This function gets each request's path, and may return a status to answer with."""

    def commit(self, files, ref="main"):
        """The commit maps each path to its bytes, or to None for a folder."""
        self.refs[ref] = f"{len(self.commits):040x}"
        folders = {str(above) for file in files for above in PurePosixPath(file).parents[:-1]}
        self.commits[self.refs[ref]] = dict.fromkeys(sorted(folders)) | dict(sorted(files.items()))

    def api_calls(self):
        return sum(path.startswith("/api/") for path in self.requests)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, address = self.server, urlsplit(self.path)
        hub.requests.append(self.path)
        hub.user_agents.add(self.headers["User-Agent"])
        if status := hub.fault(self.path):
            return self.answer(status, {"X-Error-Code": "EntryNotFound"} if status == 404 else {})
        if not (route := _ROUTE.fullmatch(address.path)):
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        revision, path = unquote(route[2] or "main"), unquote(route[3] or "")
        if (commit := hub.refs.get(revision, revision)) not in hub.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if route[1] == "tree":
            return self.list(hub.commits[commit], path, address)
        if route[1] == "resolve":
            return self.send_file(hub.commits[commit].get(path))
        return self.answer(200, {}, json.dumps({"id": "owner/name", "sha": commit}).encode())

    def list(self, files, folder, address):
        query = {name: values[0] for name, values in parse_qs(address.query).items()}
        prefix, is_recursive = folder and f"{folder}/", query.get("recursive", "").lower() == "true"
        paths = [
            path
            for path in files
            if path.startswith(prefix) and (is_recursive or "/" not in path.removeprefix(prefix))
        ]
        if not paths:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        start, headers = int(query.get("cursor", 0)), {}
        if (stop := start + ENTRIES_PER_PAGE) < len(paths):
            following = f"{address.path}?{urlencode(query | {'cursor': stop})}"
            headers["Link"] = f'<{self.server.endpoint}{following}>; rel="next"'
        page = [
            {
                "type": "directory" if files[path] is None else "file",
                "path": path,
                "size": len(files[path] or b""),
                "oid": hashlib.sha1(files[path] or b"").hexdigest(),
            }
            for path in paths[start:stop]
        ]
        return self.answer(200, headers, json.dumps(page).encode())

    def send_file(self, data):
        if data is None:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        if not self.headers["Range"]:
            return self.answer(200, {}, data)
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        return self.answer(206 if first < len(data) else 416, {}, data[first : last + 1])

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
