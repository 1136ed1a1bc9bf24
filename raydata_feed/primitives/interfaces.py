"""These protocols name what public functions accept from other libraries."""

from typing import Any, Protocol


class SupportsLenAndGetItem(Protocol):
    """This is the interface of a list, and of a map-style data set such as PyTorch's."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class SupportsArrowStream(Protocol):
    """This is the interface of an Arrow table, and of the data frames of pandas and Polars."""

    def __arrow_c_stream__(self) -> object: ...
