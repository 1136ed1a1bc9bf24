"""The loading and calling of a teacher's own code, in a replica or in the calling process."""

import copy
import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from raydata_feed.columns.block import Block, join
from raydata_feed.columns.output import BatchSlice, batch_slicer
from raydata_feed.columns.samples import detached
from raydata_feed.columns.types import Array
from raydata_feed.errors import ArgumentTypeError, FeedError
from raydata_feed.plan.keys import KeyPurpose, key_of
from raydata_feed.teachers.calls import listed_rows
from raydata_feed.teachers.cuda import seed_cuda
from raydata_feed.teachers.fingerprint import modules_named_by
from raydata_feed.teachers.knowledge import conformed, knowledge_of, refuse_padding
from raydata_feed.teachers.packed import WHOLE_ROWS
from raydata_feed.teachers.segment_calls import SegmentCalls
from raydata_feed.teachers.spec import ReadyModel, Spec
from raydata_feed.usercode.draw_detector import DrawDetector
from raydata_feed.usercode.function import UserCode, blame
from raydata_feed.usercode.seeding import Seed, seed_all
from raydata_feed.worker.remote_step import Request


class ModelRunner:
    """It loads and calls a model. It seeds the global generators, and does not restore them."""

    def __init__(self, spec: Spec, code: UserCode) -> None:
        self._spec, self._code = spec, code
        self._score: Callable[[Any], Any] | None = None
        self._segment_calls = SegmentCalls(spec)
        self.seeds_cuda = True
        self.around_seeding: Callable[[], AbstractContextManager[Any]] = nullcontext
        """The generators are seeded inside this context, which may raise to end the work."""

    def import_framework(self) -> None:
        """Import torch if the model will, since only then can its generators be seeded."""
        if self._spec.framework == "torch":
            importlib.import_module("torch")
        elif "torch" in modules_named_by(self._code.fn):
            with suppress(ImportError):  # The code may do without it.
                importlib.import_module("torch")

    def load(self) -> None:
        """Load the model.

        Every process uses the same seed, so that the replicas of a model with random weights agree.
        """
        try:
            self.import_framework()
            self._seed(key_of(KeyPurpose.BUILD))
            score = self._code.fn()
        except Exception as error:
            self._blame(error, "loading its model")
            raise
        if not callable(score):
            raise ArgumentTypeError(
                f"load of {self._spec} must return the function that scores a batch, but returned "
                f"{repr(score)[:60]}"
            )
        is_ready = isinstance(score, ReadyModel)
        self._score = partial(score.outputs, self._spec.outputs) if is_ready else score

    def answer(self, request: Request, after_call: Callable[[], None]) -> Block:
        """Return the knowledge of the request's rows. `after_call` runs after each call."""
        if request.arrays is None or self._spec.is_ready_made:
            return self._answer(request, after_call)
        try:
            call = partial(self._call, request)
            return self._segment_calls.answer(request, call, after_call)
        except Exception as error:
            error.add_note(
                f"It got the segments of packed rows as rows of their own. {WHOLE_ROWS}."
            )
            raise

    def _answer(self, request: Request, after_call: Callable[[], None]) -> Block:
        spec, schema, blocks = self._spec, request.schema, []
        slicer = batch_slicer(request.rows, spec.framework)
        for start, stop in pairwise(request.calls.tolist()):
            rows = request.rows.cut(start, stop)
            made = self._call(request, slicer(BatchSlice.alone(start, stop)), rows.ids, start)
            blocks.append(knowledge_of(made, rows, spec, schema))
            if request.schema is None:
                refuse_padding(blocks[-1], rows, spec)
                schema = blocks[0].schema
            del made
            after_call()
        return join(blocks)

    def _call(self, request: Request, batch: Any, ids: Array, start: int) -> Any:
        """Score the batch, which begins at that row of the request.

        The call is repeated if another thread may have disturbed its draws.
        """
        if request.is_from_slots:
            batch.is_from_slots = True
        numbers = request.draw_numbers
        key = key_of(request.key, *(ids if numbers is None else numbers[start:])[:1])
        if not (detector := DrawDetector(self._seed, 0)).is_needed:
            return self._seeded_call(key, batch, ids, self._seed)
        spare = copy.deepcopy(batch)  # The model may write into its input.
        made = self._seeded_call(key, batch, ids, detector)
        if notes := detector.notes():
            made = detached(made)  # It may also fill the same buffer again.
            again = partial(self._seeded_call, key, spare, ids)
            detector.confirm(notes, made, again, self._spec)
        return made

    def _seeded_call(self, key: int, batch: Any, ids: Array, seed: Seed) -> Any:
        assert self._score is not None
        seed(key)
        try:
            with _no_gradients():
                return self._score(batch)
        except Exception as error:
            self._blame(error, f"a call with {listed_rows(ids)}")
            if isinstance(error, TypeError | KeyError | AttributeError):
                kinds = {name: type(column).__name__ for name, column in batch.items()}
                error.add_note(f"With framework={self._spec.framework!r}, it got a dict: {kinds}.")
            raise

    def _seed(self, key: int) -> None:
        with self.around_seeding():
            seed_all(key)
            if self.seeds_cuda:
                seed_cuda(key)

    def _blame(self, error: Exception, where: str) -> None:
        blame(
            error, self._spec, f"{self._spec}, {where}" if isinstance(error, FeedError) else where
        )


def joined_response(blocks: list[Block], request: Request, spec: Spec) -> Block:
    """Join the replicas' blocks into one response.

    They are cast to one schema, since their types agree only if the request had a schema.
    """
    schema = request.schema or blocks[0].schema
    response = join([Block(conformed(b.columns, schema, b.ids, spec), b.ids) for b in blocks])
    assert np.array_equal(response.ids, request.rows.ids), "an answer is for other rows"
    return response


def _no_gradients() -> AbstractContextManager[Any]:
    torch = sys.modules.get("torch")
    return torch.no_grad() if torch else nullcontext()
