"""Moto's S3 server on loopback, behind a layer that logs requests and fails some of them."""

import logging
import re
import socket
import threading

from moto.moto_server.werkzeug_app import create_backend_app
from pyarrow import fs
from werkzeug.serving import make_server


class S3:
    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._app = create_backend_app("s3")
        self._lock = threading.Lock()
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.address = f"127.0.0.1:{self._server.server_port}"
        self.requests, self.faults = [], []

    def close(self):
        self._server.shutdown()

    def url(self, path):
        settings = f"scheme=http&endpoint_override={self.address}&region=us-east-1"
        return f"s3://key:hidden@{path}?{settings}"

    def filesystem(self, **options):
        """It never tries again by itself."""
        return fs.S3FileSystem(
            access_key="key",
            secret_key="hidden",
            region="us-east-1",
            scheme="http",
            endpoint_override=self.address,
            retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
            **options,
        )

    def fail(self, pattern, how, times):
        """The next requests that match fail: with a status, or by a "reset" or a "cut" reply."""
        self.faults += [(pattern, how)] * times

    def _serve(self, environ, respond):
        request = f"{environ['REQUEST_METHOD']} {environ['PATH_INFO']}"
        with self._lock:
            self.requests.append((request, environ.get("HTTP_RANGE")))
            fault = next((f for f in self.faults if re.search(f[0], request)), (None, None))
            self.faults.remove(fault) if fault[0] else None
        how = fault[1]
        if isinstance(how, int):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            code = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}[how]
            respond(f"{how} {code}", [("Connection", "close")])
            yield f"<Error><Code>{code}</Code><Message>planted</Message></Error>".encode()
            return
        if how != "reset":
            body = b"".join(self._app(environ, respond))
            yield body[: len(body) // 2] if how == "cut" else body
        if how:
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
