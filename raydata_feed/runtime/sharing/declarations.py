"""How the service of a job finds out that its ranks disagree about a shared loader."""

from collections.abc import Mapping
from dataclasses import dataclass

from raydata_feed.errors import ArgumentError

FUNCTIONS = "functions"
"""This entry of a declaration's settings is a digest of the feed's code and bound values."""


@dataclass(frozen=True)
class Declaration:
    """What one rank says about one of its shared loaders. All ranks must say the same."""

    key: str
    """It is equal for the loaders that are to share a pool."""
    name: str | None
    """This is the value of `shared=`, unless that was True."""
    rank: int
    settings: Mapping[str, str]

    def require_match(self, first: "Declaration") -> None:
        """Raise an `ArgumentError` if the first declaration with this key has other settings."""
        entries = {**self.settings, **first.settings}
        differing = [e for e in entries if self.settings.get(e) != first.settings.get(e)]
        if not differing:
            return
        entry = differing[0]
        loader = "a loader with shared=True" if self.name is None else f"the loader {self.name!r}"
        found = (
            f"other {entry} settings: {first.settings.get(entry)}, not {self.settings.get(entry)}"
        )
        advice = "All ranks need the same feed and seed, and each gets its own share of the rows"
        if entry in (FUNCTIONS, "bound values"):
            found = "other functions, or with functions that hold other values"
            advice = "Do what differs by rank in collate=, or give each rank a loader of its own"
        if self.name is None:
            advice += (
                ". Such loaders are matched in the order in which each rank makes them, so if only "
                'some ranks make one of them, give it a name, as in shared="validation", or leave '
                "shared= out"
            )
        raise ArgumentError(
            f"rank {first.rank} shares {loader} with {found}, unlike rank {self.rank}. {advice}"
        )
