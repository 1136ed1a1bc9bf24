"""The model of `Teacher.vllm`, which sends each row of a call to the server as one request.

The server batches requests itself. With one for each row, a fault names its row, a retry repeats no
other row, and replies are parsed while the server works on the rest.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from raydata_feed.columns.arrays import as_array
from raydata_feed.columns.batch import Batch
from raydata_feed.columns.types import Array
from raydata_feed.errors import ArgumentError, ArgumentTypeError, SchemaError, TeacherError
from raydata_feed.primitives.arguments import seconds, whole_number
from raydata_feed.storage.credentials import without_credentials
from raydata_feed.teachers import vllm_replies as replies
from raydata_feed.teachers.fingerprint import ModelFingerprint
from raydata_feed.teachers.forms import Wanted, wanted_of
from raydata_feed.teachers.logits import Reduced
from raydata_feed.teachers.next_token import NextToken
from raydata_feed.teachers.spec import ReadyLoad
from raydata_feed.teachers.tokens import SpecialIds, Tokens, tokens_of
from raydata_feed.teachers.topk import TopK
from raydata_feed.teachers.vllm_access import Credentials, access_of
from raydata_feed.teachers.vllm_client import Call, Client, RefusalError
from raydata_feed.teachers.vllm_replies import BadReplyError, Scores
from raydata_feed.teachers.wrapped_loads import Distrust

_OVER_THE_CAP = re.compile(r"logprobs of (\d+), which is greater than max allowed: (\d+)")
_OVER_THE_CONTEXT = re.compile(r"context length|maximum model length")
_MOST_ITEM_BYTES, _MOST_VOCABULARY_BYTES = 2**12, 2**28
_UNKNOWN_IDS = SpecialIds(None, frozenset(), frozenset())


@dataclass(frozen=True)
class VllmLoad(ReadyLoad):
    url: str
    credentials: Credentials
    model: str
    forms: tuple[TopK | NextToken, ...]
    connections: int
    retries: int
    timeout: float

    @classmethod
    def of(
        cls,
        url: Any,
        api_key: Any,
        model: Any,
        outputs: Any,
        batch_size: Any,
        retries: Any,
        timeout: Any,
    ) -> "VllmLoad":
        """Check the arguments of `Teacher.vllm`, and return its `load`."""
        if not isinstance(model, str) or not model or without_credentials(model) != model:
            raise ArgumentTypeError("model must be the name under which the server serves it")
        return cls(
            *access_of(url, api_key),
            model,
            tuple(map(_served_form, wanted_of("logits" if outputs is None else outputs))),
            whole_number("batch_size", batch_size, 1),
            whole_number("retries", retries),
            seconds("timeout", timeout),
        )

    def __call__(self) -> "VllmModel":
        client = Client(self.url, self.credentials, self.connections, self.retries, self.timeout)
        return VllmModel(client, self.model, self.forms)

    def bound(self) -> dict[str, Any]:
        return {"model": self.model, "kind": "vllm"}

    def fingerprint(self) -> ModelFingerprint:
        return ModelFingerprint.of(self.model, self.bound(), {})

    def audit(self) -> Distrust:
        return Distrust()  # No entry from before models were recorded can be a server's.


def _served_form(wanted: Wanted) -> TopK | NextToken:
    output, _, form = wanted
    if output != "logits":
        why = f"it has no output {output!r}, such as hidden states or the tokens of a text"
    elif isinstance(form, TopK) and form.temperature != 1:
        why = f"{form} needs all logits, since the server applies no temperature to a prompt"
    elif isinstance(form, TopK | NextToken):
        return form
    else:
        why = f"the form {form} needs all logits, and the server gives only the likeliest classes"
    raise ArgumentError(
        'a vLLM teacher gives "logits" as rf.TopK(k) or rf.NextToken(), as in '
        f'outputs={{"logits": rf.TopK(20)}}, but {why}; rf.huggingface.causal_lm can give that'
    )


class VllmModel:
    def __init__(self, client: Client, name: str, forms: Sequence[TopK | NextToken]) -> None:
        self._client, self._name, self._forms = client, name, forms
        ks = [form.k for form in forms if isinstance(form, TopK)]
        # Even `NextToken` asks for the likeliest class, which shows if the numbers are logits.
        self._k, self._needs_last = max(ks, default=1), bool(ks)
        self._classes: int | None = None

    def __call__(self, batch: Batch) -> dict[str, Reduced]:
        if "token_type_ids" in batch or any(isinstance(each, list) for each in batch.values()):
            raise SchemaError(
                "a vLLM teacher takes token ids and perhaps their attention mask, not "
                f"{list(batch)}; tokenize any text in a map, and name just the ids in inputs="
            )
        tokens = tokens_of(batch, _UNKNOWN_IDS, is_causal=True)
        may_be_padded = tokens.is_given is None and len(batch) == 1
        rows = [
            (f"row {number}", ids[is_token].tolist())
            for number, ids, is_token in zip(
                as_array(batch.row_ids), tokens.ids, tokens.is_token, strict=True
            )
        ]
        call = self._client.new_call()
        try:
            if self._classes is None:
                first = rows[0][0] if rows else "a row"
                count = partial(self._count_classes, first, call)
                (self._classes,) = self._client.together(call, [(first, count)])
            self._require_known(tokens, [row for row, _ in rows])
            score = partial(self._scores, call=call, may_be_padded=may_be_padded)
            works = [(row, partial(score, row, ids)) for row, ids in rows if ids]
            scores = Scores.joined(self._client.together(call, works), self._k)
        finally:
            call.ended.set()
        layout = tokens.layout()
        fields = {form: list(map(layout.arranged, self._in(form, scores))) for form in self._forms}
        return {"logits": Reduced(fields, self._classes)}

    def _require_known(self, tokens: Tokens, rows: list[str]) -> None:
        """Refuse an id that is no class. Some versions of vLLM accept one, and then crash."""
        is_unknown = (tokens.ids < 0) | (tokens.ids >= (self._classes or math.inf))
        for row, position in np.argwhere(is_unknown & tokens.is_token)[:1]:
            size = f" of {self._classes} classes" * bool(self._classes)
            raise SchemaError(
                f"{rows[row]} has the token {tokens.ids[row, position]}, which is outside the "
                f"model's vocabulary{size}; the rows need the teacher's tokenizer"
            )

    def _in(self, form: TopK | NextToken, scores: Scores) -> Sequence[Array]:
        if isinstance(form, NextToken):
            return [scores.following.astype(np.float32)]
        k, classes = form.k, self._classes or 0
        tail = np.full(len(scores.ids), -np.inf) if k == classes else scores.tail(k)
        return form._fields([scores.ids[:, :k], scores.logprobs[:, :k], tail], classes)

    def _count_classes(self, row: str, call: Call) -> int:
        """Return the width of the model's output layer, or 0 if the server does not tell it.

        No route has it. But asked for all classes, the server refuses and says how many that would
        be. One with no such cap sends them, for one position. Asking for a huge number instead
        would give only the cap, which may be less than the width or more.
        """
        request = {"model": self._name, "prompt": [0, 0], "prompt_logprobs": -1, "max_tokens": 1}
        try:
            reply = self._client.post(request, _MOST_VOCABULARY_BYTES, row, call)
            classes = replies.classes_in(reply)
        except RefusalError as error:
            classes = int(found[1]) if (found := _OVER_THE_CAP.search(str(error))) else 0
        except BadReplyError as error:
            raise self._bad_reply(row, error) from None
        if 0 < classes < self._k:
            raise SchemaError(f"TopK asks for {self._k} classes, but the model has only {classes}")
        return classes

    def _scores(self, row: str, ids: list[int], call: Call, may_be_padded: bool) -> Scores:
        try:
            reply = self._post(replies.request_for(self._name, ids, self._k), row, call)
            scores = replies.scores_in(reply, ids, self._k, self._classes or 0)
        except BadReplyError as error:
            raise self._bad_reply(row, error) from None
        except RefusalError as error:
            is_too_long = _OVER_THE_CONTEXT.search(str(error))
            if is_too_long and not self._needs_last and (full := self._filling(row, ids, call)):
                return full
            raise self._explained(error, len(ids)) from None
        if may_be_padded and (padding := replies.padding_in(reply, ids)):
            raise SchemaError(
                f"{row} seems padded on the left with {ids[0]}, which is {padding}; send the "
                'attention mask as a second input, named "attention_mask"'
            )
        return scores

    def _filling(self, row: str, ids: list[int], call: Call) -> Scores | None:
        """Score the tokens of a row that fills the context, or return None if that cannot be done.

        The server takes no prompt that long. So it gets all but the last token, and must draw that.
        """
        request = replies.request_for(self._name, ids[:-1], 2) | {"allowed_token_ids": ids[-1:]}
        try:
            return replies.forced_scores_in(self._post(request, row, call), ids)
        except BadReplyError as error:
            raise self._bad_reply(row, error) from None
        except RefusalError:
            return None

    def _post(self, request: dict[str, Any], row: str, call: Call) -> bytes:
        items = (len(request["prompt"]) + 16) * (self._k + 2)
        return self._client.post(request, items * _MOST_ITEM_BYTES, row, call)

    def _bad_reply(self, row: str, error: BadReplyError) -> TeacherError:
        return TeacherError(f"{self._client} answered {row} with {error}")

    def _explained(self, error: RefusalError, length: int) -> Exception:
        """Return the error to raise for a refusal, which says what to do if its cause is known."""
        if found := _OVER_THE_CAP.search(text := str(error)):
            return TeacherError(
                f"{text}. Start the server with --max-logprobs {self._k}, or ask for "
                f"rf.TopK({found[2]})"
            )
        if _OVER_THE_CONTEXT.search(text):
            room = ", and TopK needs room for one more" * self._needs_last
            return SchemaError(
                f"{text}. The row has {length:,} tokens{room}; cut it in a map, or start the "
                "server with a higher --max-model-len"
            )
        return TeacherError(text)
