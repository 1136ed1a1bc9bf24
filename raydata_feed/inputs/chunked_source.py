"""The public class from which a source for a user's own store derives."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Set
from typing import Any

from numpy.typing import DTypeLike

from raydata_feed.columns.fit import Declared
from raydata_feed.columns.types import FieldType
from raydata_feed.errors import ArgumentError, ArgumentTypeError
from raydata_feed.feed import Feed
from raydata_feed.primitives.arguments import whole_number
from raydata_feed.primitives.interfaces import SupportsArrowStream
from raydata_feed.recipe.recipe import Recipe
from raydata_feed.sources.own_store import OwnStore


class ChunkedSource(ABC):
    """The base class of a source for a store of your own, whose chunks can be read in any order.

    Define `chunks` and `read`, and call `feed`. The object is pickled to the reader processes, so
    let it hold paths and settings, and open files and connections in `read`.

    Example:
        >>> class Squares(rf.ChunkedSource):
        ...     def chunks(self):
        ...         return [range(0, 3), range(3, 5)]
        ...
        ...     def read(self, chunk):
        ...         return {"square": np.array(chunk) ** 2}
        >>> Squares().feed().batch(5).batch_at(0)["square"]
        array([ 0,  1,  4,  9, 16])
    """

    @abstractmethod
    def chunks(self) -> Iterable[Any]:
        """List the store's chunks, in the same order in each run. Those of 1 to 8 MB shuffle best.

        Returns:
            A small value for each chunk, such as a file's name or a range of keys.
        """

    @abstractmethod
    def read(self, chunk: Any) -> SupportsArrowStream | Mapping[str, Any]:
        """Return the rows of one chunk, which must be the same and in the same order each time.

        Args:
            chunk: One of the values that `chunks` has returned.

        Returns:
            An Arrow table or record batch, a data frame, or a dict of columns.
        """

    def num_rows(self, chunk: Any) -> int | None:
        """Return how many rows a chunk has. Define this, and the feed knows its length.

        Args:
            chunk: One of the values that `chunks` has returned.

        Returns:
            The exact number of rows that `read` returns. By default it is None, for unknown.
        """
        return None

    def feed(
        self,
        *,
        schema: Mapping[str, FieldType | DTypeLike] | None = None,
        fill_null: Mapping[str, Any] | None = None,
    ) -> Feed:
        """Return a feed of the rows of all chunks.

        The first, the middle and the last chunk are read now, to find the fields and their types.

        Args:
            schema: The types of some or all fields, to which their values are cast. Each is a dtype
                or a field type, as in `{"label": "uint8", "ids": rf.sequence("int32")}`.
            fill_null: The value that replaces a null, for each field that needs one, as in
                `{"label": -1}`. Any other null is None in a sample.

        Returns:
            A feed that knows its length if `num_rows` is defined.

        Raises:
            ArgumentError: One of the methods returns the wrong kind of value.
            SchemaError: The chunks differ in their types, or a value does not fit its type.
            DataError: A chunk has another number of rows than `num_rows` gave. On reading, it also
                means that a chunk has changed since this call.
        """
        name = type(self).__name__
        for method in ("chunks", "read", "num_rows"):
            if not callable(getattr(self, method)):
                raise ArgumentTypeError(f"{name}.{method} must be a method, but it is a value")
        chunks = self.chunks()
        if isinstance(chunks, str | bytes | Set) or not isinstance(chunks, Iterable):
            raise ArgumentTypeError(
                f"{name}.chunks must return a list, in a fixed order, not {chunks!r:.60}"
            )
        keys = list(chunks)
        given = list(map(self.num_rows, keys))
        counts = [whole_number(f"the result of {name}.num_rows", n) for n in given if n is not None]
        if 0 < len(counts) < len(keys):
            raise ArgumentError(
                f"{name}.num_rows returned None for chunk {keys[given.index(None)]!r:.200}; it "
                "must give a number for every chunk or for none"
            )
        known = counts if len(counts) == len(keys) else None
        return Feed(Recipe(OwnStore(name, self.read, keys, known, Declared.of(schema, fill_null))))
