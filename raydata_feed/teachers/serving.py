"""The offering of a teacher to other programs: by name on its cluster, or on a TCP port."""

from __future__ import annotations

from functools import partial
from typing import Self

from raydata_feed.primitives.constructors import private_constructor
from raydata_feed.teachers.backend import Release, TeacherBackend

_open: set[Serving] = set()
"""This keeps each serving alive until it is closed, even if the program drops its reference."""


@private_constructor
class Serving:
    """A serving is the handle of a teacher that other programs can reach.

    Get one from `Teacher.serve` or `Teacher.listen`, and not by calling this class. It goes on
    until it or the teacher is closed, its `with` block ends or its program ends.

    Attributes:
        address: The name to pass to `Teacher.connect`, or the `tcp://host:port` to pass to
            `Teacher.remote`.
    """

    address: str

    def __init__(self, address: str, backend: TeacherBackend, end: Release) -> None:
        def on_release() -> None:
            _open.discard(self)
            end()

        self.address, self._release = address, backend.hold(on_release)
        _open.add(self)

    def __repr__(self) -> str:
        return f"<Serving at {self.address}{'' if self in _open else ', closed'}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop serving the teacher, and stop its replicas unless something else is using them."""
        self._release()


def serve_by_name(backend: TeacherBackend, name: str) -> Serving:
    handle, release = backend.acquire(warm=False)
    try:
        serving = Serving(name, backend, handle.publish(name, backend.spec))
    finally:
        release()
    return _when_loaded(serving, backend)


def serve_on_port(
    backend: TeacherBackend, host: str, port: int, texts: tuple[str, ...], most_bytes: int
) -> Serving:
    """Answer Propeller's requests of up to `most_bytes`. `texts` are the inputs to decode."""
    from raydata_feed.teachers.slotted import answer_slots
    from raydata_feed.wire.server import Server

    handle, release = backend.acquire(warm=False)
    score = partial(backend.score, ask=handle.ask, is_from_slots=True)
    try:
        server = Server(host, port, partial(answer_slots, score, backend.spec, texts), most_bytes)
        serving = Serving(server.address, backend, server.close)
    finally:
        release()
    return _when_loaded(serving, backend)


def _when_loaded(serving: Serving, backend: TeacherBackend) -> Serving:
    try:
        backend.handle().prepare(wait=True)
    except BaseException:
        serving.close()
        raise
    return serving
