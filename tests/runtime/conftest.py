from contextlib import ExitStack, closing

import pytest

import raydata_feed as rf
from tests.runtime.local_session import LocalSession


@pytest.fixture
def local_session(monkeypatch):
    """Services run in this process, with fake readers and no Ray."""
    with closing(LocalSession()) as session:
        monkeypatch.setattr("raydata_feed.runtime.sharing.connection.connect", lambda: session)
        yield session


@pytest.fixture
def served():
    """Serves a feed, and connects all its ranks."""
    with ExitStack() as stack:

        def serve(feed, world_size, num_workers=2, **options):
            service = stack.enter_context(feed.serve("feed", world_size, num_workers, **options))
            return service, [stack.enter_context(rf.connect("feed", r)) for r in range(world_size)]

        yield serve
