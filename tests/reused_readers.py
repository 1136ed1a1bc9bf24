"""Lets the readers of a closed pool serve the next, since each takes seconds to start."""

from contextlib import contextmanager, suppress

import pytest

from raydata_feed.errors import FeedTimeoutError
from raydata_feed.runtime.actor import Actor
from raydata_feed.runtime.cluster import placement
from raydata_feed.runtime.cluster.calls import CallError
from raydata_feed.runtime.readers.pool import ActorPool

_READER = "readers.reader.Reader"
_FINISH_SECONDS = 2
"""A reader whose task takes longer than this is killed, as it would be outside the tests."""


class SpareReaders:
    """Real actors that have forgotten their program. They keep the modules that it imported."""

    def __init__(self):
        self._spares = []

    @contextmanager
    def in_use(self):
        """Within this context, a pool takes spare readers first, and leaves its own as spares."""
        start, resize, close = Actor.start, ActorPool.resize, ActorPool.close

        def resize_with_two_or_none(pool, size):
            if size > 1 and len(self._spares) == 1:  # It would finish before a second is up.
                self.close()
            resize(pool, size)

        def take_or_start(session, kind, options, *arguments):
            while kind == _READER and self._spares:
                actor, its_options = self._spares.pop()
                if actor.session is session and its_options == options:
                    return actor
                actor.kill()
            return start(session, kind, options, *arguments)

        def keep_and_close(pool):
            options = placement.options(pool._resources)
            for reader in [each for each in pool._readers.values() if each.is_loaded]:
                with suppress(CallError, FeedTimeoutError):
                    _forget_program(reader.actor)
                    self._spares.append((pool._readers.pop(reader.number).actor, options))
            close(pool)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Actor, "start", take_or_start)
            patch.setattr(ActorPool, "resize", resize_with_two_or_none)
            patch.setattr(ActorPool, "close", keep_and_close)
            yield

    def close(self):
        while self._spares:
            self._spares.pop()[0].kill()


def _forget_program(actor):
    """An actor runs its calls in order, so its last task has ended when this returns."""
    forgotten = actor.ask("__ray_call__", lambda reader: vars(reader).clear() or reader.__init__())
    actor.wait(forgotten, _FINISH_SECONDS)
