"""The search for one teacher's knowledge of some rows: in the cache, and else by a request."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np

from raydata_feed.columns.block import Block, join
from raydata_feed.columns.types import Array, Schema
from raydata_feed.primitives.timing import count
from raydata_feed.teachers.calls import plan_calls
from raydata_feed.teachers.spec import Spec
from raydata_feed.worker.context import Context

if TYPE_CHECKING:
    from raydata_feed.teachers.cache import KnowledgeCache


@dataclass(frozen=True, eq=False)
class Lookup:
    """What the cache has for some rows, and the calls in which the model must score the others."""

    schema: Schema | None
    """These are the types of the knowledge, if they are known."""
    cached: Block | None
    asked: Array
    """These are the indices of the rows to request, in the order of the calls."""
    calls: Array
    keys: Array | None
    """These are the cache keys of the rows to request."""
    sources: Array
    """Row i gets row `sources[i]` of the cached knowledge and the response, joined."""

    @classmethod
    def of(
        cls,
        rows: Block,
        spans: Array,
        spec: Spec,
        schema: Schema | None,
        cache: "KnowledgeCache | None",
        context: Context,
    ) -> "Lookup":
        """Search the cache for these inputs, of which those with equal `spans` may share a call."""
        cached, keys, sources = None, None, np.empty(len(rows), np.int64)
        asked = missing = copies = np.arange(len(rows))
        if cache:
            schema, keys = schema or cache.schema(context.warn), cache.keys_of(rows.columns)
            if schema:
                hits, columns = cache.get(keys, schema, context.warn, rows)
                cached, sources[hits] = Block(columns, rows.ids[hits]), np.arange(len(hits))
                missing = np.delete(missing, hits)
            # Rows with equal content are requested only once.
            _, firsts, copies = np.unique(keys[missing].view("V16")[:, 0], True, True)
            asked = missing[firsts]
        calls = np.zeros(1, np.int64)
        if len(asked):
            chosen = rows.take(asked) if cache else rows
            order, calls = plan_calls(chosen, spans[asked], spec, context.source.name_row)
            sources[missing] = len(rows) - len(missing) + np.argsort(order)[copies]
            asked = asked[order]
        return cls(schema, cached, asked, calls, None if keys is None else keys[asked], sources)

    def knowledge(
        self, response: Block | None, cache: "KnowledgeCache | None", context: Context
    ) -> Block:
        """Store the response in the cache, and return the knowledge of all the rows, in order."""
        if response and cache:
            cache.put(cast(Array, self.keys), response, context.warn)
        count("scored_rows", len(self.asked))
        if self.keys is not None:
            count("cached_rows", len(self.sources) - len(self.asked))
            count("uncached_rows", len(self.asked))
        if parts := [part for part in (self.cached, response) if part]:
            return join(parts).take(self.sources)
        return no_knowledge(self.schema or {})  # Packed rows of only padding have no segment.


def no_knowledge(schema: Schema) -> Block:
    """Return a block of these types with no row."""
    return Block({name: kind.empty() for name, kind in schema.items()}, np.zeros(0, np.int64))
