"""A step that turns one row into many, written as a new step of the library would be."""

from raydata_feed.steps.protocol import RowStep
from raydata_feed.usercode.function import UserCode


class Expand(RowStep):
    expands = True

    def bind(self, fn):
        return lambda sample, row_id, key: list(fn(sample))


def expanded(feed, fn):
    return feed._then(Expand(code=UserCode(fn, "expand")))
