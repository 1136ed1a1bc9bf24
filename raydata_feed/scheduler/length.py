"""The number of steps in an epoch, for `len(loader)`."""

from raydata_feed.plan.batches import Share
from raydata_feed.plan.ledger import change_of
from raydata_feed.plan.position import Position
from raydata_feed.plan.selection import NO_STOP
from raydata_feed.recipe.recipe import Recipe
from raydata_feed.recipe.seeking import passed_rows, row_at, with_seeds
from raydata_feed.recipe.sizes import sizes_only
from raydata_feed.scheduler.hosts import InlineHost
from raydata_feed.scheduler.prefetch import EpochEnd
from raydata_feed.worker.compiler import compile_recipe


class StepCounter:
    """Computes the steps where it can. Otherwise it runs the planners on the rows' sizes alone."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._sizes: Recipe | None = None
        self._latest: tuple[object, int] = (None, 0)

    def steps(self, start: Position) -> int:
        """Return the steps of the epoch that starts there, or raise `UnknownLengthError`."""
        recipe, rows, epoch = self._recipe, self._recipe.num_rows, start.epoch
        change = change_of(start)
        assert recipe.batching is not None
        if rows is not None and recipe.batching.size:
            if change and rows:
                origin = change.origin
                seeded = with_seeds(recipe, origin)
                passed = passed_rows(seeded, origin) // rows + origin.at.epoch
                rows -= row_at(seeded, start) + int((passed == epoch).sum())
            return start.step + recipe.batching.steps(rows)
        if self._latest[0] != (key := (epoch, change and change.key, start.is_migrated)):
            self._sizes = self._sizes or sizes_only(
                recipe, recipe.weigher if recipe.batching.budget else None
            )
            host = InlineHost(compile_recipe(self._sizes), holds_rows=False)
            try:
                end = host.next(host.open(start, Share(), NO_STOP, None), epoch, None)
            finally:
                host.close()
            assert isinstance(end, EpochEnd)
            self._latest = key, end.steps
        return self._latest[1]
