"""Receipts: what a job records of each file that it finishes, so that a later run can keep it."""

import json
import socket
from collections.abc import Collection
from dataclasses import dataclass, replace

from raydata_feed.errors import DataError, StorageError
from raydata_feed.formats.manifest import Shard, check_seal, sealed, shard_name, unfinished_name
from raydata_feed.plan.position import Position
from raydata_feed.storage.file import File, each_of
from raydata_feed.storage.folder import Folder

SHARDS, SPILLS = "shard", "pile"
"""These are the kinds of file series, as the names of their working files spell them."""


@dataclass(frozen=True, eq=False)
class Receipt:
    """The record of one finished file, and of the positions between which its rows lie."""

    shard: Shard
    start: Position
    end: Position
    """In both positions, `step` holds the number of the file that starts there."""
    basis: str
    """This is a digest of what only running the job reveals. It must match to keep the file."""

    @property
    def number(self) -> int:
        """The file's number in its series."""
        return self.start.step

    def encode(self) -> bytes:
        where = {"start": self.start.to_json(), "end": self.end.to_json()}
        return sealed({"shard": self.shard.to_json(), **where, "basis": self.basis})


@dataclass(frozen=True)
class FileSeries:
    """The numbered files of one kind that an attempt writes."""

    folder: Folder
    attempt: str
    kind: str
    compressor: str
    has_receipts: bool

    def name(self, number: int) -> str:
        return (
            shard_name(number, self.attempt)
            if self.kind == SHARDS
            else self.working(f"{number}.recordio")
        )

    def working(self, ending: str) -> str:
        """Return the name of one of the attempt's working files, which the commit deletes."""
        return f"{unfinished_name(self.attempt)}.{self.kind}-{ending}"

    def require_seen(self) -> None:
        """Raise unless this node sees the job's folder. One on a separate disk lacks the mark."""
        if not self.folder.is_remote and not self.folder.find(unfinished_name(self.attempt)):
            raise StorageError(
                f"{self.folder.path} on the writer's node {socket.gethostname()} is not the folder "
                "that this job began, so no shard is written there. Use storage that all nodes "
                "share, such as NFS or S3, or keep the writers on one node with worker_labels="
            )

    def record(self, receipt: Receipt) -> None:
        if self.has_receipts:
            # A receipt need not be durable: if it is damaged, its file is merely written again.
            name = self.working(f"{receipt.number}.json")
            self.folder.write(name, receipt.encode(), durable=False)

    def receipts(self, attempts: Collection[str]) -> list[Receipt]:
        """Return the receipts of these attempts whose files are present and have the right size."""
        found = self.folder.files() if attempts else {}
        starts = tuple(replace(self, attempt=attempt).working("") for attempt in attempts)
        files = [
            f for name, f in found.items() if name.startswith(starts) and name.endswith(".json")
        ]
        receipts = each_of(_read, files, self.folder.is_remote)
        return [
            receipt
            for receipt in filter(None, receipts)
            if (file := found.get(receipt.shard.name)) and file.size == receipt.shard.size
        ]


def _read(file: File) -> Receipt | None:
    try:
        document = json.loads(file.read())
        check_seal(document)
        start, end = Position.from_json(document["start"]), Position.from_json(document["end"])
        return Receipt(Shard.from_json(document["shard"]), start, end, document["basis"])
    except (DataError, ValueError, KeyError, TypeError, AttributeError):
        return None
