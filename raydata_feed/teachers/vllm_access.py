"""A server's address and credentials, which are held apart so that no message shows the latter."""

import base64
import os
import re
import secrets
from typing import Any
from urllib.parse import unquote, urlsplit

from raydata_feed.errors import ArgumentError, ArgumentTypeError
from raydata_feed.usercode.pickling import is_for_own_actors

KEY_VARIABLE = "VLLM_API_KEY"
_headers: dict[str, str] = {}
"""It has the header of each `Credentials` that this process has made or received, by its handle."""


class Credentials:
    """The `Authorization` header of a server's requests, if there is one.

    The object holds only a random handle. The header goes along to the program's own actors, but
    into no other pickle, since that may be written to a checkpoint. Such a copy takes its key from
    the environment, if it is loaded in another process.
    """

    def __init__(self, header: str | None, handle: str | None = None) -> None:
        self._handle = handle or secrets.token_hex(8)
        if header is not None:
            _headers[self._handle] = header

    def __reduce__(self) -> tuple[Any, ...]:
        header = self._known()
        # An empty header is no secret, and keeps a copy from sending the environment's key.
        return Credentials, (header if is_for_own_actors() or not header else None, self._handle)

    @property
    def header(self) -> str:
        return self._known() or ""

    def _known(self) -> str | None:
        return _headers[self._handle] if self._handle in _headers else _from_environment()

    def removed_from(self, text: str) -> str:
        """Return a server's text without the credentials, which some proxies repeat in errors."""
        scheme, _, value = self.header.partition(" ")
        hidden = [value]
        if scheme == "Basic":
            hidden += base64.b64decode(value).decode().split(":", 1)
        for secret in sorted(filter(None, hidden), key=len, reverse=True):
            # JSON and Python's repr put a backslash before some characters.
            pattern = r"\\*".join(map(re.escape, secret))
            # One of a few characters counts only as a whole word, or no message would be legible.
            text = re.sub(rf"(?<!\w){pattern}(?!\w)" if len(secret) < 6 else pattern, "***", text)
        return text


def access_of(url: Any, api_key: Any) -> tuple[str, Credentials]:
    """Check the arguments, and return the URL of the completions route and the credentials.

    No error repeats an argument, since a malformed URL may hold a password anywhere.
    """
    if not isinstance(url, str) or not isinstance(api_key, str | None):
        raise ArgumentTypeError("url must be a str, and api_key a str or None")
    try:
        parts = urlsplit(url.strip())
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound or parts.query or parts.fragment or "@" in parts.path:
        raise ArgumentError(
            'url must be the address of the server, such as "http://127.0.0.1:8000", with no '
            "query, and with any password in it percent-encoded"
        )
    user, _, host = parts.netloc.rpartition("@")
    if user and api_key:
        raise ArgumentError("url has a user name, so api_key cannot be sent too; leave one out")
    header: str | None
    if user:
        pair = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
        header = f"Basic {base64.b64encode(pair.encode()).decode()}"
    elif api_key is not None:
        header = _bearer(api_key, "api_key")
    else:
        header = _from_environment()
    root = re.sub(r"(/v1(/completions)?)?/*$", "", parts.path, count=1)
    return f"{parts.scheme}://{host}{root}/v1/completions", Credentials(header)


def _from_environment() -> str | None:
    return _bearer(os.environ.get(KEY_VARIABLE, ""), KEY_VARIABLE) or None


def _bearer(key: str, name: str) -> str:
    """Return the header for a key. An HTTP library would refuse a bad one by printing it."""
    if not re.fullmatch("[ -~]*", key := key.strip()):
        raise ArgumentError(f"{name} has a line break or another character that no header can hold")
    return key and f"Bearer {key}"
