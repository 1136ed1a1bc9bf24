"""Steps that have part of their work done by a service, as `distill` does by its teachers.

Such a step inquires, and concludes once the answers are there. In a stage on readers the two are
separate tasks, so that no reader waits. Anywhere else, `Consulting.apply` waits in between.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.types import Array, Schema
from raydata_feed.engine.context import Context, Survey
from raydata_feed.steps.protocol import Step
from raydata_feed.timing import meter

Answer = Callable[[], list[Block]]
"""Waits for the answer to a question. Its blocks, joined, have a row for each row asked."""


@dataclass(frozen=True, eq=False)
class Question:
    rows: Block
    calls: Array
    """The offsets that part the rows. Each part is answered alone, by any replica."""
    key: int = 0
    """With a call's first row id, it seeds the global generators."""
    schema: Schema | None = None
    """Of the answer, where it is known."""
    arrays: tuple[str, ...] | None = None
    """If the rows are segments of packed rows, this names the sequences that were arrays there."""
    is_from_slots: bool = False
    """Whether the rows came from a client, which may have padded them with zeros."""

    def part(self, first: int, stop: int) -> "Question":
        calls = self.calls[first : stop + 1]
        rows = self.rows.cut(int(calls[0]), int(calls[-1]))
        return replace(self, rows=rows, calls=calls - calls[0])


@dataclass(frozen=True, eq=False)
class Inquiry:
    questions: dict[str, Question]
    """By the key of the service to ask."""
    notes: Any = None
    """What the step wants to be reminded of when it concludes."""


class Answerer(Protocol):
    def ask(self, question: Question) -> Answer: ...


class Consulted(Answerer, Protocol):
    """`ask` is for a process that has no link to it, and so no readers."""

    key: str

    @property
    def label(self) -> str:
        """Its stage in `stats()`."""

    def lease(self, warm: bool) -> tuple[Any, Callable[[], None]]:
        """A link to it on Ray, and a function that gives it up. With `warm`, it gets ready now."""


class ConsultStep(Step):
    rewrites = True

    @property
    def services(self) -> Sequence[Consulted]:
        raise NotImplementedError

    @property
    def models(self) -> list[str]:
        """A label for the model of each service, which tells two of one version apart."""
        raise NotImplementedError

    @property
    def bound(self) -> list[dict[str, Any]]:
        """The plain values that the code of each service has bound."""
        raise NotImplementedError

    @property
    def remembers(self) -> bool:
        """Whether it keeps answers, and so may never ask."""
        raise NotImplementedError

    def inquire(
        self, block: Block, spans: Array, key: int, known: Any, context: Context
    ) -> Inquiry:
        """Rows with equal `spans` may share a call. `known` is the survey's, or None before it."""
        raise NotImplementedError

    def conclude(
        self, block: Block, inquiry: Inquiry, answers: Mapping[str, Answer], context: Context
    ) -> tuple[Block, Survey]:
        """The same rows with their new fields, and what they show of all other rows."""
        raise NotImplementedError


@dataclass(frozen=True)
class Consulting:
    """The operation of such a step."""

    step: ConsultStep
    place: int
    slot: int

    def __str__(self) -> str:
        return str(self.step)

    def apply(self, block: Block, places: Array, context: Context) -> tuple[Block, Array]:
        return self.consult(block, places, context)[0], places

    def consult(self, block: Block, places: Array, context: Context) -> tuple[Block, Survey]:
        inquiry, links = self.inquire(block, places, context), context.memory.links
        answers = {
            service.key: _asked(links.get(service.key, service), question, service.label)
            for service in self.step.services
            if (question := inquiry.questions.get(service.key))
        }
        return self.conclude(block, inquiry, answers, context)

    def conclude(
        self, block: Block, inquiry: Inquiry, answers: Mapping[str, Answer], context: Context
    ) -> tuple[Block, Survey]:
        with meter().timed(self.step.label):
            return self.step.conclude(block, inquiry, answers, context)

    def inquire(self, block: Block, places: Array, context: Context) -> Inquiry:
        survey = context.facts.surveys.get(self.slot)
        spans = places // context.span if context.span else np.zeros_like(places)
        known = survey.known if survey else None
        with meter().timed(self.step.label):
            return self.step.inquire(block, spans, context.key(self.place), known, context)


def _asked(answerer: Answerer, question: Question, label: str) -> Answer:
    def wait() -> list[Block]:
        with meter().timed(label):
            return answer()

    with meter().timed(label):
        answer = answerer.ask(question)
    return wait
