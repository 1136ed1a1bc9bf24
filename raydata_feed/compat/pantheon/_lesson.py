"""What `start_knowledge_service` runs: a reader's batches through a program, as knowledge."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash

import raydata_feed as rf
from raydata_feed.compat.fluid import CPUPlace, Variable, default_main_program, tensor_of
from raydata_feed.compat.pantheon._knowledge import (
    Header,
    Rows,
    as_column,
    describe,
    encode,
    levels_of,
    values_of,
)
from raydata_feed.compat.reader import batch
from raydata_feed.errors import ArgumentTypeError, SampleError
from raydata_feed.primitives.arguments import field_names, require_fields

_ANY_ROWS = 2**40


class Lesson:
    header: Header | None = None
    """Known after the first batch."""

    def __init__(
        self,
        feed_list: Sequence[Variable | str],
        schema: Mapping[str, Variable | str],
        program: Any,
        reader_config: Mapping[str, Any],
        use_fp16: bool,
    ) -> None:
        if not isinstance(schema, Mapping) or not isinstance(feed_list, list | tuple):
            raise ArgumentTypeError(
                "feed_list must be a list, and schema a dict, of variables or names"
            )
        names = field_names("feed_list", list(map(_name, feed_list)))
        declared = default_main_program().variables
        self._inputs = {
            name: declared.get(name, name) if isinstance(given, str) else given
            for name, given in zip(names, feed_list, strict=True)
        }
        self._schema, self.names = schema, list(field_names("schema", list(schema)))
        self._sources = field_names("schema's values", set(map(_name, schema.values())))
        self._batches, self._use_fp16 = _batches_of(reader_config, list(names)), use_fp16
        if not callable(program):
            raise ArgumentTypeError(
                "program must be a function from a dict of the inputs to a dict of outputs, not a "
                f"{type(program).__name__}"
            )
        self._program = program
        self._model = rf.Teacher(
            lambda: self._outputs, names, version=0, batch_size=_ANY_ROWS, name="program"
        )

    def records(self) -> Iterator[bytes]:
        """One pass."""
        done = 0
        for fields in self._batches():
            given = zip(self._inputs.values(), fields, strict=True)
            inputs = rf.Batch({_name(v): _input(v, values) for v, values in given})
            if not (count := len(Rows.of(inputs, None, "a batch of the reader"))):
                continue
            inputs.row_ids, done = np.arange(done, done + count), done + count
            digests = np.stack(list(map(_digests, inputs.values())), axis=1)
            known = self._model(inputs)
            columns = {name: as_column(name, known[_name(v)]) for name, v in self._schema.items()}
            yield encode(Rows(columns, digests), self._checked(columns), self._use_fp16)
        if not done:
            raise rf.ArgumentError(
                "the reader gave no batch; it must start anew at each call, and a sample_generator "
                "drops a short last batch unless drop_last is False"
            )

    def _outputs(self, inputs: rf.Batch) -> dict[str, Any]:
        # Copied first, since the program may write into its inputs.
        passed = {name: _copied(inputs[name]) for name in self._sources if name in inputs}
        if not isinstance(made := self._program(dict(inputs)), Mapping):
            raise rf.SchemaError(f"program must return a dict, not a {type(made).__name__}")
        known = {**passed, **made}
        require_fields(self._sources, known, "schema", "the program's inputs and outputs")
        return {name: known[name] for name in self._sources}

    def _checked(self, columns: dict[str, Any]) -> Header:
        """Sizes may differ from batch to batch, as padded widths do."""
        found = describe(columns)
        if self.header is None:
            for name, source in self._schema.items():
                if isinstance(source, Variable) and len(source.shape) == len(found[name]["shape"]):
                    sizes = zip(source.shape, found[name]["shape"], strict=True)
                    found[name]["shape"] = [-1 if own == -1 else size for own, size in sizes]
            self.header = Header(found, list(self._inputs))
        for name, entry in self.header.description.items():
            first, now = ({**e, "shape": len(e["shape"])} for e in (entry, found[name]))
            if first != now:
                raise rf.SchemaError(f"{name!r} was {entry} at first, but is now {found[name]}")
        return self.header


def _name(variable: Any) -> Any:
    return variable.name if isinstance(variable, Variable) else variable


def _copied(column: Any) -> Any:
    if isinstance(column, rf.Ragged):
        return rf.Ragged(column.values.copy(), [level.copy() for level in column.offsets])
    return column.copy()


def _batches_of(config: Mapping[str, Any], names: list[str]) -> Callable[[], Iterable[Any]]:
    """A reader whose items have the values of each field."""

    def fields(item: Any) -> Any:
        if isinstance(item, Mapping):
            require_fields(names, item, "feed_list", "the reader's item")
            return [item[name] for name in names]
        if not hasattr(item, "__len__") or len(item) != len(names):
            raise SampleError(f"the reader must give a list of {names}, not {repr(item)[:80]}")
        return item

    def by_field(samples: Iterable[Any]) -> list[Any]:
        return list(map(list, zip(*map(fields, samples), strict=True))) or [[] for _ in names]

    kinds = ("sample_generator", "sample_list_generator", "batch_generator")
    if (kind := next((kind for kind in kinds if kind in config), None)) is None:
        raise rf.ArgumentError(f"reader_config needs one of the keys {', '.join(kinds)}")
    if not callable(reader := config[kind]):
        raise ArgumentTypeError(f"{kind} must be the generator function, not its result")
    if kind == "sample_generator":
        if "batch_size" not in config:
            raise rf.ArgumentError("with a sample_generator, reader_config needs a batch_size")
        reader = batch(reader, config["batch_size"], config.get("drop_last", True))
    return lambda: map(fields if kind == "batch_generator" else by_field, reader())


def _input(variable: Variable | str, values: Any) -> Any:
    is_joined = isinstance(values, rf.Ragged) or hasattr(values, "lod")
    if isinstance(variable, Variable) and not is_joined:
        values = tensor_of(variable, values, CPUPlace())
    try:
        return as_column(_name(variable), values)
    except ValueError as error:
        if isinstance(error, rf.FeedError):
            raise
        raise rf.SchemaError(
            f"the samples of {variable!r} differ in shape; pad them, or put a variable with a "
            "lod_level in feed_list"
        ) from None


def _digests(column: Any) -> Any:
    """Zeros at a row's end do not count, since teachers may pad to different widths."""
    values, bounds = np.ascontiguousarray(values_of(column)), np.arange(len(column) + 1)
    for level in levels_of(column):
        bounds = level[bounds]
    data, starts = values.tobytes(), (bounds * values[:1].nbytes).tolist()
    rows = (data[start:stop].rstrip(b"\0") for start, stop in pairwise(starts))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, rows), np.uint64).view(np.int64)
