"""A server on loopback that answers the completions route as the source of vLLM 0.36 says."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np


class RefusedError(Exception):
    """Its arguments are the status and the message."""


@dataclass
class Reply:
    body: object
    """This is JSON data or bytes."""
    status: int | None = 200
    """With None, the server sends the bytes alone and hangs up."""
    headers: dict = field(default_factory=dict)


class Server:
    """`logits_of` maps token ids to their logits. The other arguments are named as vLLM's are."""

    def __init__(self, logits_of, name, max_model_len=64):
        self.logits_of, self.name, self.max_model_len = logits_of, name, max_model_len
        self.max_logprobs, self.logprobs_mode, self.generation_config = 20, "raw_logprobs", {}
        self.authorization = None
        self.classes = logits_of([0]).shape[1]
        self.meddle = lambda request, reply: reply
        """A test sets this to change or delay replies."""
        self.requests, self.authorizations = [], set()
        self.in_flight = self.most_in_flight = self.connections = 0
        self._lock, self._rng = threading.Lock(), np.random.default_rng(0)
        self._http = _Http(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._http.shutdown()
        self._http.server_close()

    @property
    def prompts(self):
        """The rows that it was sent, without the request that asks for the number of classes."""
        return [each["prompt"] for each in self.requests if each["prompt_logprobs"] != -1]

    @contextmanager
    def counted(self):
        with self._lock:
            self.in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            yield
        finally:
            with self._lock:
                self.in_flight -= 1

    def answer(self, path, authorization, request):
        self.requests.append(request)
        self.authorizations.add(authorization)
        try:
            if self.authorization not in (None, authorization):
                reply = Reply({"error": "Unauthorized"}, 401)
            elif path != "/v1/completions":
                reply = Reply({"detail": "Not Found"}, 404)
            else:
                with self._lock:
                    reply = Reply({"model": self.name, "choices": [self._choice(request)]})
        except RefusedError as error:
            status, message = error.args
            reply = Reply({"error": {"message": message, "param": None, "code": status}}, status)
        return self.meddle(request, reply)

    def _choice(self, request):
        tokens = request["prompt"]
        k = self._checked(request)
        logits = np.asarray(self.logits_of(tokens), np.float32)
        is_logits = self.logprobs_mode.endswith("logits")
        scores = logits if is_logits else _log_softmax(logits)
        entries = [_entry(scores[at], token, k) for at, token in enumerate(tokens[1:])]
        choice = {"index": 0, "text": "", "prompt_logprobs": [None, *entries], "logprobs": None}
        choice["prompt_token_ids"] = tokens if request.get("return_token_ids") else None
        if request.get("logprobs") is not None:
            processed = self._processed(logits[-1], self.generation_config | request)
            drawn = int((processed + self._rng.gumbel(size=self.classes)).argmax())
            last = scores[-1]
            if self.logprobs_mode.startswith("processed"):
                last = processed if is_logits else _log_softmax(processed)
            form = "token_id:{}" if request.get("return_tokens_as_token_ids") else "text {}"
            entry = _entry(last, drawn, request["logprobs"])
            top = {form.format(token): item["logprob"] for token, item in entry.items()}
            choice["logprobs"] = {"tokens": [form.format(drawn)], "top_logprobs": [top]}
        return choice

    def _checked(self, request):
        """Return the number of classes that the request wants for each token of its prompt."""
        tokens, k = request["prompt"], request["prompt_logprobs"]
        k = self.classes if k == -1 else k
        if request["model"] != self.name:
            raise RefusedError(404, f"The model `{request['model']}` does not exist.")
        if not tokens:
            raise RefusedError(400, "The decoder prompt cannot be empty")
        if len(tokens) + max(request["max_tokens"], 1) > self.max_model_len:
            limit = f"This model's maximum context length is {self.max_model_len} tokens."
            raise RefusedError(400, f"{limit} However, your prompt has {len(tokens)} input tokens.")
        for kind, count in (("sample", request.get("logprobs", 0)), ("prompt", k)):
            if count > self.max_logprobs != -1:
                cap = f"which is greater than max allowed: {self.max_logprobs}"
                raise RefusedError(400, f"Requested {kind} logprobs of {count}, {cap}")
        if max(tokens) >= self.classes:
            raise RefusedError(400, f"Token id {max(tokens)} is out of vocabulary")
        return k

    def _processed(self, logits, settings):
        logits = logits / np.float32(settings.get("temperature", 1))
        if allowed := settings.get("allowed_token_ids"):
            logits[np.delete(np.arange(self.classes), allowed)] = -np.inf
        if (k := settings.get("top_k", 0)) > 0:
            logits[np.argsort(-logits)[k:]] = -np.inf
        return logits


def _log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _entry(scores, token, k):
    """Return the token itself and then the k likeliest, of which it may be one."""
    top = np.argpartition(-scores, k - 1)[:k]
    top = top[np.argsort(-scores[top])].tolist()
    ranked = [
        (token, int((scores >= scores[token]).sum())),
        *zip(top, range(1, k + 1), strict=True),
    ]
    return {
        each: {
            "logprob": max(float(scores[each]), -9999.0),
            "rank": rank,
            "decoded_token": "<|endoftext|>" if each == len(scores) - 1 else " word",
        }
        for each, rank in ranked
    }


class _Http(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.owner.connections += 1
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.owner.counted():
            reply = self.server.owner.answer(self.path, self.headers["Authorization"], request)
        if reply.status is None:
            self.wfile.write(reply.body)
            self.close_connection = True
            return
        body = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        self.close_connection = "Content-Length" in reply.headers
        self.send_response(reply.status)
        for name, value in ({"Content-Length": len(body)} | reply.headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
