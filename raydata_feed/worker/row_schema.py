"""How the probe finds the types of the samples that per-row functions make."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple, cast

import numpy as np

from raydata_feed.columns.block import Block, join
from raydata_feed.columns.fit import Sample
from raydata_feed.columns.infer import PROBE_ROWS
from raydata_feed.columns.samples import size_of
from raydata_feed.columns.types import Array, Schema
from raydata_feed.errors import DataError
from raydata_feed.worker.cutoff import Cutoff
from raydata_feed.worker.expansion import ExpandOperation
from raydata_feed.worker.first_rows import FEW_BYTES, MOST_AT_ONCE, Scanner
from raydata_feed.worker.first_values import schema_of_first_samples
from raydata_feed.worker.kept_types import KeptTypes
from raydata_feed.worker.operations import Operation, RowOperation
from raydata_feed.worker.placed_rows import Rows


class _Made(NamedTuple):
    """Some samples of an operation, and where they came from."""

    samples: list[Sample]
    origin: Block
    """These are rows as they were when they last had types."""
    parents: Array
    """For each sample, this has its row there."""
    cost: int
    """This is how many rows it took to make them."""


def row_schema(scanner: Scanner, operation: RowOperation, earlier: Sequence[Operation]) -> Schema:
    """Return the schema of what the operation makes of the rows that have passed `earlier`."""
    kept, context, has_rows = KeptTypes(), scanner.context, False
    operations = [*earlier, operation]
    context.skipped.clear()

    def parts() -> Iterator[tuple[list[Sample], int]]:
        nonlocal has_rows
        held, nbytes, cost = list[_Made](), 0, 0
        work = partial(_samples, scanner, *_split_at_columns(earlier, operation))
        for made in chain(scanner.evidence(work, operations), [None]):
            if made is not None:
                has_rows, cost = has_rows or bool(made.samples), cost + made.cost
                held.append(made)
                nbytes += made.origin.nbytes + _measured(scanner, made.samples)
                yield made.samples, 0
            # Whether a field has nulls is judged by as many rows as can be held.
            if made is None or nbytes > FEW_BYTES:
                _add_evidence(kept, held)
                held, nbytes = [], 0
            if made is None:
                yield [], cost or MOST_AT_ONCE
                cost = 0

    declared = operation.declared
    schema = schema_of_first_samples(parts(), declared, str(operation), typing_rows(operations))
    if context.skipped and not has_rows:
        raise DataError.all_skipped(len(context.skipped), context.skipped[0])
    inferred = schema.keys() - declared.types.keys()
    return schema | {name: kind for name, kind in kept.types().items() if name in inferred}


def _samples(
    scanner: Scanner,
    typed: Sequence[Operation],
    untyped: Sequence[Operation],
    last: RowOperation,
    source_rows: Rows,
) -> Iterator[_Made]:
    """Yield the samples that `last` makes of these rows, after the other operations."""
    for origin in filter(len, scanner.through(typed, source_rows)):
        block = origin.block
        numbered = Rows(block, np.arange(len(block)), scanner.context.draw_numbers(origin))
        for rows in filter(len, scanner.through(untyped, numbered)):
            if isinstance(last, ExpandOperation):
                for piece in scanner.pieces(last, rows):
                    parents = rows.places[piece.parents]
                    yield _Made(piece.samples, block, parents, len(parents))
            else:
                samples, parents = last.samples(rows, scanner.context)
                yield _Made(samples, block, rows.places[parents], len(rows))


def _measured(scanner: Scanner, samples: list[Sample]) -> int:
    with suppress(RecursionError):  # Building the column refuses such a value.
        sizes = list(map(size_of, samples))
        scanner.measure(max(sizes, default=0), 1)
        return sum(sizes)
    return 0


def typing_rows(operations: Sequence[Operation]) -> int:
    """Return how many rows decide the types. A glimpse adds last siblings to the first rows."""
    expands = any(isinstance(operation, ExpandOperation) for operation in operations)
    return PROBE_ROWS * (1 + expands)


def _split_at_columns(
    earlier: Sequence[Operation], last: RowOperation
) -> tuple[Sequence[Operation], Sequence[Operation], RowOperation]:
    """Split the operations where the rows were last columns, and fuse the functions after that."""
    typed, untyped = list(earlier), list[Operation]([last])
    while typed and (
        isinstance(typed[-1], Cutoff) or getattr(typed[-1], "output", "") == "samples"
    ):
        before, after = typed.pop(), untyped[0]
        if type(before) is RowOperation and isinstance(after, RowOperation):
            untyped[0] = replace(after, chain=before.chain + after.chain)
        else:
            untyped.insert(0, before)
    return typed, untyped[:-1], cast(RowOperation, untyped[-1])


def _add_evidence(kept: KeptTypes, held: list[_Made]) -> None:
    blocks, families = [], []
    for made in held:
        rows, starts = np.unique(made.parents, return_index=True)
        blocks.append(made.origin if len(rows) == len(made.origin) else made.origin.take(rows))
        families += [made.samples[a:b] for a, b in pairwise([*starts, len(made.samples)])]
    if families:
        kept.add(join(blocks), families)
