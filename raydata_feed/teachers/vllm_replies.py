"""What to ask vLLM's completions route for a row, and how its reply becomes our positions.

Its entry t has the likeliest classes for token t, and that token itself if it is not among them.
The first entry is null. Our position t has the classes for token t + 1, so the entries move down by
one, and the last position is the distribution from which the server draws the token after the row.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from raydata_feed.columns.types import Array

_MINUS_INFINITY = -9999.0
"""JSON has no infinity, so vLLM sends this."""
_ROUNDING = 1e-6
"""A sum of probabilities that come from float32 is uncertain by about this much."""
_LEAST_TOP = -math.log(2**22)
"""The likeliest class has at least this log probability, in a vocabulary of up to 4 million."""
_PADDING = re.compile(r"<.*(pad|eos|eot|end|/s|unk).*>|\[PAD\]", re.IGNORECASE)
_OTHER_TOKENS = "scores for other tokens than were sent"

_UNCHANGED = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
"""These settings leave a distribution as it is.

A server takes those that a request leaves out from the model's generation config, and with
`--logprobs-mode processed_logprobs` applies them to the distribution of the drawn token.
"""


class BadReplyError(Exception):
    """A reply is not that of vLLM to the request. The message completes "answered with"."""


class _Item(msgspec.Struct, gc=False):
    logprob: float


class _Drawn(msgspec.Struct):
    tokens: list[str]
    top_logprobs: list[dict[str, float]]


class _Choice(msgspec.Struct):
    prompt_logprobs: list[dict[int, _Item] | None] | None = None
    prompt_token_ids: list[int] | None = None
    logprobs: _Drawn | None = None


class _Reply(msgspec.Struct):
    choices: list[_Choice]


_decoder = msgspec.json.Decoder(_Reply)


@dataclass(frozen=True)
class Scores:
    """What the server says at each position of some tokens."""

    ids: Array
    """These are the k likeliest classes, likeliest first, and those that tie by their ids."""
    logprobs: Array
    following: Array
    """This is the log probability of the next token, and 0 after the last."""

    @classmethod
    def joined(cls, rows: Sequence["Scores"], k: int) -> "Scores":
        parts = [cls(np.zeros((0, k), np.int32), np.zeros((0, k)), np.zeros(0)), *rows]
        return cls(
            np.concatenate([part.ids for part in parts]),
            np.concatenate([part.logprobs for part in parts]),
            np.concatenate([part.following for part in parts]),
        )

    def tail(self, k: int) -> Array:
        """Return the log of the probability that the k likeliest classes leave.

        Where 1 minus their sum is lost in rounding, it is put at k times the k-th probability,
        which is the sum if the rest fall with the square of their rank. So it is finite, as a
        reverse KL needs, unless the other classes are impossible.
        """
        top = self.logprobs[:, :k]
        rest = 1 - np.exp(top).sum(axis=1)
        known = np.log(np.maximum(rest, _ROUNDING))
        guess = np.minimum(known, top[:, -1] + math.log(k))
        tail: Array = np.where(rest > _ROUNDING, known, guess)
        return tail


def request_for(model: str, tokens: list[int], k: int) -> dict[str, Any]:
    """Return the request for the k likeliest classes after each of the tokens."""
    return {
        "model": model,
        "prompt": tokens,
        "add_special_tokens": False,
        "prompt_logprobs": k,
        "max_tokens": 1,
        "logprobs": k,
        "return_tokens_as_token_ids": True,
        "return_token_ids": True,
        **_UNCHANGED,
    }


def scores_in(reply: bytes, tokens: list[int], k: int, classes: int) -> Scores:
    """Check and convert the reply to `request_for`. `classes` is 0 if their number is unknown."""
    scores = _scores_of(*_entries_in(reply, tokens), k, classes)
    scores.following[-1] = 0
    return scores


def forced_scores_in(reply: bytes, tokens: list[int]) -> Scores | None:
    """Convert the reply to a request for 2 classes, in which the last token had to be drawn.

    Only `following` is of use. The result is None if the server reports the distribution after it
    has ruled out the other tokens.
    """
    entries, following = _entries_in(reply, tokens[:-1])
    if following != tokens[1:]:
        raise BadReplyError(_OTHER_TOKENS)
    if (scores := _scores_of(entries, following, 2, 0)).logprobs[-1, 1] == -np.inf:
        return None
    unused = np.zeros((len(tokens), 1), np.int32)
    return Scores(unused, unused, np.append(scores.following, 0))


def _scores_of(
    entries: list[dict[int, _Item]], following: list[int], k: int, classes: int
) -> Scores:
    sizes = np.fromiter(map(len, entries), np.int64, len(entries))
    if (odd := np.flatnonzero((sizes < k) | (sizes > k + 1))).size:
        raise BadReplyError(f"{sizes[odd[0]]} classes at position {odd[0]}, and not {k} or {k + 1}")
    count, items = int(sizes.sum()), chain.from_iterable(map(dict.values, entries))
    values = np.fromiter(map(attrgetter("logprob"), items), np.float64, count)
    values[values <= _MINUS_INFINITY] = -np.inf
    ids = np.fromiter(chain.from_iterable(entries), np.float64, count)  # No id overflows a float.
    if ids.min() < 0 or ids.max() >= (classes or 2**31):
        raise BadReplyError("ids outside the model's vocabulary")
    is_following = ids == np.repeat(following, sizes)
    if is_following.sum() != len(entries):
        raise BadReplyError(_OTHER_TOKENS)
    is_top = ~is_following | np.repeat(sizes == k, sizes)
    top, top_ids = values[is_top].reshape(-1, k), ids[is_top].astype(np.int32).reshape(-1, k)
    order = np.lexsort((top_ids, -top))
    top, top_ids = np.take_along_axis(top, order, 1), np.take_along_axis(top_ids, order, 1)
    totals = np.add.reduceat(np.exp(np.minimum(values, 1)), np.cumsum(sizes) - sizes)
    if totals.max() > 1.001 or top[:, 0].min() < _LEAST_TOP:
        raise BadReplyError(
            "numbers that are no log probabilities; start it with the default --logprobs-mode"
        )
    return Scores(top_ids, top, values[is_following])


def _entries_in(reply: bytes, tokens: list[int]) -> tuple[list[dict[int, _Item]], list[int]]:
    """Return an entry for each of our positions, and the token that follows each."""
    choice = _choice_in(reply)
    if (given := choice.prompt_logprobs) is None:
        raise BadReplyError("no prompt_logprobs, so it is not vLLM, or a proxy drops that field")
    if len(given) != len(tokens):
        raise BadReplyError(f"scores for {len(given):,} tokens, but the row has {len(tokens):,}")
    if choice.prompt_token_ids not in (None, tokens) or given[0] is not None:
        raise BadReplyError(_OTHER_TOKENS)
    drawn, last = _drawn_in(choice)
    return [*(entry or {} for entry in given[1:]), last], [*tokens[1:], drawn]


def _choice_in(reply: bytes) -> _Choice:
    try:
        choices = _decoder.decode(reply).choices
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise BadReplyError(f"something that is no completion ({error})") from None
    if len(choices) != 1:
        raise BadReplyError(f"{len(choices)} completions, and not one")
    return choices[0]


def _drawn_in(choice: _Choice) -> tuple[int, dict[int, _Item]]:
    """Return the token that was drawn after the row, and its entry."""
    if (drawn := choice.logprobs) and len(drawn.tokens) == len(drawn.top_logprobs) == 1:
        top = drawn.top_logprobs[0]
        if all(re.fullmatch("token_id:[0-9]{1,10}", name) for name in (*drawn.tokens, *top)):
            entry = {int(name[9:]): _Item(logprob) for name, logprob in top.items()}
            return int(drawn.tokens[0][9:]), entry
    raise BadReplyError("no scores by token id for the one token after the row")


def classes_in(reply: bytes) -> int:
    """Return the size of the last entry, in a reply to a request for all classes."""
    return len((_choice_in(reply).prompt_logprobs or [None])[-1] or ())


def padding_in(reply: bytes, tokens: list[int]) -> str | None:
    """Return the text of the token that a row begins with twice, if rows are padded with such.

    The reply must have passed `scores_in`.
    """
    if len(tokens) < 3 or tokens[0] != tokens[1] or len(set(tokens)) == 1:
        return None
    entry = msgspec.json.decode(reply)["choices"][0]["prompt_logprobs"][1]
    text = str(entry.get(str(tokens[1]), {}).get("decoded_token"))
    return text if _PADDING.fullmatch(text) else None
