"""Azurite behind a proxy, and a small Hugging Face Hub. Both log requests and can fail some."""

import base64
import hashlib
import hmac
import http.client
import json
import re
import shutil
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlencode, urlsplit

from pyarrow import fs

from tests.processes import missing

_INSTALLED = Path(__file__).parents[2] / "build/azurite/node_modules/.bin"
_KEY = base64.b64encode(b"hidden").decode()


def dead_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


class _Server:
    """`answer(method, target, headers, body)` returns a status, headers and a body."""

    def __init__(self):
        self.requests, self.faults, self.after_each = [], [], lambda: None
        lock, outer = threading.Lock(), self

        class Handler(BaseHTTPRequestHandler):
            protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

            def handle_expect_100(self):
                # Azure's client misreads a reply that arrives together with "100 Continue", and
                # aborts if it is an error. Only a request with no body can get them together.
                return self.headers["Content-Length"] == "0" or super().handle_expect_100()

            def serve(self):
                body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
                request = f"{self.command} {unquote(self.path)}"
                with lock:
                    outer.requests.append(request)
                    fault = next((f for f in outer.faults if re.search(f[0], request)), None)
                    outer.faults.remove(fault) if fault else None
                if fault:
                    busy = {"x-ms-error-code": "ServerBusy", "x-ms-retry-after-ms": "1"}
                    status, headers, body = fault[1], busy, b""
                else:
                    status, headers, body = outer.answer(
                        self.command, self.path, self.headers, body
                    )
                    outer.after_each()
                self.send_response_only(status)
                for name, value in {"content-length": len(body), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body * (self.command != "HEAD"))

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

        ThreadingHTTPServer.request_queue_size = 64
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        self.address = f"127.0.0.1:{self._server.server_port}"

    def fail(self, pattern, status, times):
        self.faults += [(pattern, status)] * times

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class Azure(_Server):
    def __init__(self, folder):
        program = shutil.which("azurite-blob", path=_INSTALLED) or shutil.which("azurite-blob")
        if not program or not (node := shutil.which("node")):
            missing("Azurite is not installed; run npm install --prefix build/azurite azurite")
        options = "--inMemoryPersistence --disableTelemetry --skipApiVersionCheck --silent"
        self.direct = dead_address()
        host, port = self.direct.split(":")
        self._process = subprocess.Popen(
            [node, program, "--blobHost", host, "--blobPort", port, *options.split()],
            env={"AZURITE_ACCOUNTS": f"account:{_KEY}"},
            cwd=folder,
            stdout=subprocess.PIPE,
            text=True,
        )
        assert any("successfully listens" in line for line in self._process.stdout)
        super().__init__()

    def close(self):
        super().close()
        self._process.kill()
        self._process.communicate()

    def filesystem(self, address=None):
        return fs.AzureFileSystem(
            "account",
            account_key=_KEY,
            blob_storage_authority=address or self.address,
            dfs_storage_authority=address or self.address,
            blob_storage_scheme="http",
            dfs_storage_scheme="http",
        )

    def url(self, path, expiry="2099-01-01T00:00:00Z"):
        """It has a shared access signature for the account."""
        terms = {"sp": "rwdlac", "ss": "b", "srt": "sco", "se": expiry, "sv": "2019-12-12"}
        signed = "account\n{sp}\n{ss}\n{srt}\n\n{se}\n\n\n{sv}\n".format(**terms)
        terms["sig"] = base64.b64encode(hmac.digest(b"hidden", signed.encode(), "sha256"))
        return f"abfs://account@{self.address}/{path}?enable_tls=false&{urlencode(terms)}"

    def answer(self, method, target, headers, body):
        connection = http.client.HTTPConnection(self.direct)
        connection.request(method, target, body or None, dict(headers))
        reply = connection.getresponse()
        dropped = ("transfer-encoding", "connection", "keep-alive")
        kept = {k.lower(): v for k, v in reply.getheaders() if k.lower() not in dropped}
        body = reply.read()
        connection.close()
        return reply.status, kept, body


class Hub(_Server):
    """It serves the data set `team/data`, with the requests that `HfFileSystem` makes."""

    def __init__(self):
        super().__init__()
        self._commits, self._branches = {}, {"~parquet": None}

    def push(self, files, branch="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self._commits[commit], self._branches[branch] = files, commit
        self._branches["~parquet"] = self._branches.get("refs/convert/parquet")

    def answer(self, method, target, headers, body):
        pattern = r"(?:/api)?/datasets/team/data(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        if not (found := re.fullmatch(pattern, (url := urlsplit(target)).path)):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        kind, revision, path = found[1], unquote(found[2] or "main"), unquote(found[3] or "")
        if (files := self._commits.get(commit := self._branches.get(revision, revision))) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if kind in (None, "revision"):
            return 200, {}, json.dumps({"id": "team/data", "sha": commit}).encode()
        if kind == "resolve" and path in files:
            if not (span := re.findall(r"\d+", headers.get("Range", ""))):
                return 200, {}, files[path]
            return 206, {}, files[path][int(span[0]) : int(span[1]) + 1]
        entries, is_deep = {}, "recursive=true" in url.query.lower()
        for name in (
            name for name in files if kind == "tree" and name.startswith(path and f"{path}/")
        ):
            parts, depth = name.split("/"), len(path.split("/")) if path else 0
            for count in range(depth + 1, len(parts) + 1 if is_deep else depth + 2):
                data = files.get(entry := "/".join(parts[:count]), b"")
                entries[entry] = {
                    "type": "file" if entry in files else "directory",
                    "path": entry,
                    "size": len(data),
                    "oid": hashlib.sha1(data).hexdigest(),
                }
        if not entries:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        return 200, {}, json.dumps(list(entries.values())).encode()
