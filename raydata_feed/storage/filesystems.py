"""What differs between the kinds of file system: their URLs, their settings and their versions."""

import re
from datetime import datetime, timedelta
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote

from raydata_feed.storage.credentials import without_credentials
from raydata_feed.storage.retries import retrying
from raydata_feed.storage.silence import WatchedHandle, answered

_GCS_RETRY_TIME = timedelta(seconds=5)
"""Its client would try for 15 minutes, in silence."""
_WEB_URL = re.compile(r"fsspec\+(https?://)([^/?]*@)?([^?]*)(.*)", re.DOTALL)
_SERVER_SETTINGS = (
    *("endpoint_override", "account_name", "blob_storage_authority"),
    *("endpoint", "endpoint_url", "host", "port"),
)
_ETAGS = ("blob_id", "xet_hash", "ETag", "etag", "generation", "CRC")
_TIMES = ("mtime", "LastModified", "last_modified", "created")
"""These are the names under which the file systems of fsspec give a file's version."""


class Version(NamedTuple):
    """What storage tells of a remote file's version. What it does not tell is empty or zero."""

    etag: bytes
    modified: int


def is_fsspec_url(url: str) -> bool:
    """Tell whether fsspec opens the URL. It takes the path as it stands, with no escapes."""
    return url.startswith(("fsspec+", "hf://"))


def from_url(url: str) -> tuple[Any, str]:
    """Return the file system of a URL, and the path within that file system."""
    from pyarrow import fs

    if not is_fsspec_url(url):
        # People write object keys unescaped: with spaces, a # or the brackets of a pattern.
        scheme, _, rest = url.partition("://")
        host, slash, below = rest.partition("/")
        url = f"{scheme}://{host}{slash}" + quote(below, safe="%/:?&=@+,;")
        filesystem, path = retrying(lambda: fs.FileSystem.from_uri(url))
        return impatient(filesystem), path
    try:
        filesystem, path = retrying(lambda: fs.FileSystem.from_uri(url))
    except (ImportError, ValueError) as error:  # The protocol is unknown, or needs a package.
        raise OSError(str(error)) from error
    if web := _WEB_URL.fullmatch(url):
        from raydata_feed.storage.handlers import Web

        handler = Web(filesystem.handler.fs, web[2] or "", web[4])
        return fs.PyFileSystem(handler), web[1] + web[3]
    return filesystem, path


def impatient(filesystem: Any) -> Any:
    """Return the file system, but with a limit on its client's own retries if it has none."""
    if _innermost(filesystem).type_name != "gcs":
        return filesystem
    if filesystem.type_name == "subtree":
        return type(filesystem)(filesystem.base_path, impatient(filesystem.base_fs))
    if (settings := _settings(filesystem)).get("retry_time_limit"):
        return filesystem
    return type(filesystem)(**settings | {"retry_time_limit": _GCS_RETRY_TIME})


def info_of(filesystem: Any, path: str) -> Any:
    return _looked_up(filesystem, path, path)


def infos_in(filesystem: Any, folder: str, recursive: bool = False) -> list[Any]:
    from pyarrow import fs

    selector = fs.FileSelector(folder or "/", allow_not_found=True, recursive=recursive)
    try:
        return list(_looked_up(filesystem, folder, selector))
    except FileNotFoundError:
        # pyarrow raises this if the folder was missing, but had been made when it looked again.
        return list(_looked_up(filesystem, folder, selector))


def open_remote(filesystem: Any, path: str) -> Any:
    """Return a handle whose `read_at` does not wait for long on a silent server."""
    if not _waits_long(filesystem):
        return filesystem.open_input_file(path)
    probe = partial(filesystem.get_file_info, path)
    return WatchedHandle(answered(partial(filesystem.open_input_file, path), probe), probe)


def refreshed(filesystem: Any, seen: dict[int, Any]) -> Any:
    """Return the file system for a new listing. `seen` has those of the listing's earlier paths.

    fsspec shares its file systems within a process, and they remember what they have listed.
    """
    if (inner := _fsspec_of(filesystem)) is None:
        return filesystem
    if id(inner) not in seen:
        from raydata_feed.storage.handlers import Hub

        inner.invalidate_cache()
        seen[id(inner)] = type(filesystem)(Hub(inner)) if inner.protocol == "hf" else filesystem
    return seen[id(inner)] if inner.protocol == "hf" else filesystem


def has_headers(filesystem: Any) -> bool:
    """Tell whether opening a file fetches its version, and leaves no connection open."""
    return _innermost(filesystem).type_name in ("s3", "abfs")


def version_of(filesystem: Any, path: str, handle: Any) -> Version:
    """Return the version of a remote file that `handle` has opened just now."""
    from pyarrow import fs

    headers = handle.metadata() if has_headers(filesystem) else {}
    if "ETag" in headers and "Last-Modified" in headers:
        seconds = int(datetime.fromisoformat(headers["Last-Modified"].decode()).timestamp())
        return Version(headers["ETag"], seconds * 10**9)
    if _fsspec_of(filesystem) is None:
        return Version(b"", info_of(filesystem, path).mtime_ns or 0)
    info = retrying(lambda: _fsspec_info(filesystem.handler, path))
    etag = " ".join(str(info[key]) for key in _ETAGS if info.get(key))
    times = (info[key] for key in _TIMES if isinstance(info.get(key), int | float | datetime))
    return Version(etag.encode(), fs.FileInfo(path, mtime=next(times, None)).mtime_ns or 0)


def address_of(filesystem: Any, path: str) -> str:
    """Return text that tells a file from those of other servers, and holds no credentials."""
    if filesystem.type_name == "subtree":
        return address_of(filesystem.base_fs, filesystem.base_path + path.lstrip("/"))
    if (inner := _fsspec_of(filesystem)) is not None:
        settings = inner.storage_options
        # A query, or the archive that holds a file, may choose the data as well as grant access.
        path += f" {getattr(filesystem.handler, 'query', '')} {settings.get('fo', '')}"
    else:
        settings = _settings(filesystem)
    server = [settings.get(name) for name in _SERVER_SETTINGS]
    return without_credentials(f"{filesystem.type_name} {server} {path}")


def _looked_up(filesystem: Any, path: str, request: Any) -> Any:
    call = partial(filesystem.get_file_info, request)
    if _waits_long(filesystem):
        call = partial(answered, call, partial(filesystem.get_file_info, path))
    return retrying(call)


def _waits_long(filesystem: Any) -> bool:
    return _innermost(filesystem).type_name in ("gcs", "abfs")


def _fsspec_info(handler: Any, path: str) -> Any:
    from raydata_feed.storage.handlers import Hub, Web

    if isinstance(handler, Hub):
        return handler.fs.info(handler.pinned(path))
    handler.fs.invalidate_cache(path)
    return handler.fs.info(handler.url(path) if isinstance(handler, Web) else path)


def _fsspec_of(filesystem: Any) -> Any:
    if not filesystem.type_name.startswith("py::fsspec+"):
        return None
    return getattr(filesystem.handler, "fs", None)


def _innermost(filesystem: Any) -> Any:
    return _innermost(filesystem.base_fs) if filesystem.type_name == "subtree" else filesystem


def _settings(filesystem: Any) -> dict[str, Any]:
    """Return the arguments of one of Arrow's own file systems, which only pickling reveals."""
    if filesystem.type_name not in ("s3", "gcs", "abfs", "hdfs"):
        return {}
    return dict(filesystem.__reduce__()[1][0])
