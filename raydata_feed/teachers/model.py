"""`Model`: a teacher's own code, as a replica or the calling process runs it."""

import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import numpy as np

from raydata_feed.columns.block import Block, join
from raydata_feed.columns.output import Stamp, batch_cutter
from raydata_feed.engine.consulting import Question
from raydata_feed.errors import ArgumentTypeError, FeedError
from raydata_feed.plan.keys import Use, key_of
from raydata_feed.steps.draws import seed_all
from raydata_feed.teachers.knowledge import conformed, knowledge_of, refuse_padding
from raydata_feed.teachers.spec import Spec
from raydata_feed.usercode import UserCode, blame


class Model:
    """It seeds the global generators, and does not put them back."""

    def __init__(self, spec: Spec, code: UserCode) -> None:
        self._spec, self._code = spec, code
        self._score: Callable[[Any], Any] | None = None

    def load(self) -> None:
        """Once. With one seed everywhere, so that replicas of a model with random weights agree."""
        if self._score is not None:
            return
        try:
            if self._spec.framework == "torch":
                importlib.import_module("torch")
            seed_all(key_of(Use.BUILD))
            score = self._code.fn()
        except Exception as error:
            self._blame(error, "loading its model")
            raise
        if not callable(score):
            raise ArgumentTypeError(
                f"load of {self._spec} must return the function that scores a batch, but returned "
                f"{repr(score)[:60]}"
            )
        self._score = score

    def answer(self, question: Question, after_call: Callable[[], None]) -> Block:
        assert self._score is not None
        spec, schema, blocks = self._spec, question.schema, []
        cut_batch = batch_cutter(question.rows, spec.framework)
        for start, stop in pairwise(question.calls.tolist()):
            ids = question.rows.ids[start:stop]
            batch = cut_batch(Stamp.alone(start, stop))
            seed_all(key_of(question.key, *ids[:1]))
            try:
                with _no_gradients():
                    made = self._score(batch)
            except Exception as error:
                shown = ", ".join(map(str, ids[:8])) + ", ..." * (len(ids) > 8)
                self._blame(error, f"a call with the {len(ids)} row(s) [{shown}]")
                if isinstance(error, TypeError | KeyError | AttributeError):
                    kinds = {name: type(column).__name__ for name, column in batch.items()}
                    error.add_note(f"With framework={spec.framework!r}, it got a dict: {kinds}.")
                raise
            blocks.append(knowledge_of(made, ids, spec, schema))
            if question.schema is None:
                refuse_padding(blocks[-1], question.rows.cut(start, stop), spec)
                schema = blocks[0].schema
            del made
            after_call()
        return join(blocks)

    def _blame(self, error: Exception, where: str) -> None:
        blame(
            error, self._spec, f"{self._spec}, {where}" if isinstance(error, FeedError) else where
        )


def joined_answer(blocks: list[Block], question: Question, spec: Spec) -> Block:
    """Of the blocks that replicas gave, which agree on the types only if the question had them."""
    schema = question.schema or blocks[0].schema
    answer = join([Block(conformed(b.columns, schema, b.ids, spec), b.ids) for b in blocks])
    assert np.array_equal(answer.ids, question.rows.ids), "an answer is for other rows"
    return answer


def _no_gradients() -> AbstractContextManager[Any]:
    torch = sys.modules.get("torch")
    return torch.no_grad() if torch else nullcontext()
