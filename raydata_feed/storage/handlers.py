"""Adapters for the fsspec file systems whose requests need another path than the one shown."""

import re
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
from pyarrow import fs

_REPOSITORY = re.compile(
    r"((?:datasets/|spaces/|models/)?[^/@]+/[^/@]+)(@refs/(?:convert|pr)/[^/]+|@[^/]+)?"
)


class Hub(fs.FSSpecHandler):  # type: ignore[misc]
    """The Hugging Face Hub, with each branch held at the commit that it had when it was listed.

    The Hub's client never looks at a file's version again, so a push would go unnoticed.
    """

    def __init__(self, filesystem: Any) -> None:
        super().__init__(filesystem)
        self._pinned: dict[str, str] = {}

    def get_file_info(self, paths: Iterable[str]) -> Any:
        for path in (paths := list(paths)):
            self.pinned(path)
        return super().get_file_info(paths)

    def open_input_file(self, path: str) -> Any:
        # By default, each read would fetch 5 MB more than it was asked for.
        return pa.PythonFile(self.fs.open(self.pinned(path), "rb", cache_type="none"), mode="r")

    def pinned(self, path: str) -> str:
        """Return the path with a commit as its revision."""
        if path.startswith("buckets/") or not (found := _REPOSITORY.match(path)):
            return path
        if found[0] not in self._pinned:
            self._pinned[found[0]] = self._at_commit(found[0], found[1])
        return self._pinned[found[0]] + path[found.end() :]

    def _at_commit(self, root: str, repository: str) -> str:
        from huggingface_hub import HfApi

        try:
            where = self.fs.resolve_path(root)
        except ValueError as error:
            raise OSError(str(error)) from None
        api = HfApi(self.fs.endpoint, self.fs.token)
        commit = api.repo_info(
            where.repo_id, revision=where.revision, repo_type=where.repo_type, timeout=20
        ).sha
        # A mirror may serve only branches.
        if commit and self.fs.exists(pinned := f"{repository}@{commit}"):
            return pinned
        return root


class Web(fs.FSSpecHandler):  # type: ignore[misc]
    """An HTTP server. A URL's password and query are kept here, so that no path shows them."""

    def __init__(self, filesystem: Any, user: str, query: str) -> None:
        super().__init__(filesystem)
        self.user, self.query = user, query

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Web) and vars(self) == vars(other)

    def get_file_info(self, paths: Iterable[str]) -> Any:
        return [self._shown(info) for info in super().get_file_info(map(self.url, paths))]

    def get_file_info_selector(self, selector: Any) -> Any:
        folder = selector.base_dir.replace("://", f"://{self.user}", 1)
        listed = fs.FileSelector(folder, selector.allow_not_found, selector.recursive)
        return list(map(self._shown, super().get_file_info_selector(listed)))

    def open_input_file(self, path: str) -> Any:
        return super().open_input_file(self.url(path))

    def url(self, path: str) -> str:
        return path.replace("://", f"://{self.user}", 1) + self.query

    def _shown(self, info: Any) -> Any:
        path = info.path.replace(f"://{self.user}", "://", 1).removesuffix(self.query)
        return fs.FileInfo(path, info.type, size=info.size, mtime_ns=info.mtime_ns)
