"""These are the library's exceptions, each of which is a `FeedError` and a fitting built-in."""

import pickle


class FeedError(Exception):
    """Every error that the library itself raises is an instance of this class.

    Each is also an instance of the built-in exception that fits it, such as `ValueError`. An
    exception of a user's function is not wrapped, and keeps its own class.
    """


class ArgumentError(FeedError, ValueError):
    """An argument has a value that cannot be used, or steps are in an order that is refused."""


class ArgumentTypeError(ArgumentError, TypeError):
    """An argument is of the wrong kind."""


class NamesNeededError(ArgumentError):
    """The files do not name their fields. The attribute `names` suggests names that would fit."""

    names: tuple[str, ...] = ()


class SchemaError(FeedError, ValueError):
    """A row does not fit its schema, or two schemas disagree."""


class UnknownFieldError(SchemaError, KeyError):
    """A name is not among the fields."""

    def __str__(self) -> str:
        # KeyError would print the message in quotes.
        return Exception.__str__(self)


class SampleError(SchemaError, AssertionError):
    """A sample has the wrong fields. Programs written for Paddle catch the `AssertionError`."""


class SlotTypeError(SchemaError, RuntimeError):
    """A slot cannot hold an array. Programs written for Propeller catch the `RuntimeError`."""


class DataError(FeedError, ValueError):
    """A file is damaged, has changed, or is not in the format that it is read as.

    It also means that a generator does not repeat its rows, or that `on_error="skip"` left no row.
    """

    @classmethod
    def all_skipped(cls, count: int, first: str) -> "DataError":
        """Return the error for a feed in which `on_error="skip"` dropped every row.

        Args:
            count: The number of rows that were dropped.
            first: A description of the first failure.

        Returns:
            The error, for the library to raise.
        """
        return cls(
            f'no row is left, since on_error="skip" dropped the {count:,} on which a function '
            f'raised; at first, {first}. Leave on_error="skip" out to see the traceback'
        )


class StorageError(FeedError, OSError):
    """Storage could not be listed, read or written."""


class PathNotFoundError(StorageError, FileNotFoundError):
    """A path does not exist, or names no data file."""

    path = ""

    @classmethod
    def of(cls, path: str) -> "PathNotFoundError":
        """Return the error for a file that existed when the feed was built, and is now gone."""
        error = cls(f"{path} is gone, or this node cannot see it")
        error.path = path
        return error


class PathExistsError(StorageError, FileExistsError):
    """Writing would replace something, and that was not asked for or is not allowed."""


class StateError(FeedError, ValueError):
    """Saved state is malformed, or belongs to another feed."""

    @classmethod
    def past_the_end(cls, source: object) -> "StateError":
        """Return the error for a source that ends before the position in saved state.

        Args:
            source: The source, whose text the message shows.

        Returns:
            The error, for the library to raise.
        """
        return cls(
            f"{source} now ends before the saved position, so it has other rows than when the "
            "state was saved. Restore the data, or call set_epoch to begin an epoch anew"
        )


class OutOfRangeError(ArgumentError, IndexError):
    """A step or a row id lies outside the data."""


class UnknownLengthError(FeedError, TypeError):
    """Only reading the data can tell how many steps an epoch has."""


class PicklingError(FeedError, pickle.PicklingError, TypeError):
    """A function or a value cannot travel between processes."""


class ReaderError(FeedError, RuntimeError):
    """Reader processes keep dying, or the loader, its service or its cluster is gone."""


class TeacherError(FeedError, RuntimeError):
    """A teacher keeps dying, is gone or cannot be found, or its server has refused a request."""


class ResourceError(FeedError, RuntimeError):
    """The cluster, the CPUs, the device or the package that was asked for is not there."""


class FeedTimeoutError(FeedError, TimeoutError):
    """A loader's or a teacher's timeout has passed."""


class FeedWarning(UserWarning):
    """The feed works, but probably not as well as its author expects."""
