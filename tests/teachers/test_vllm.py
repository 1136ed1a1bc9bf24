"""A vLLM teacher against a server with a table for a model, which fails in every way."""

import copy
import json
import logging
import os
import pickle
import socket
import sys
import threading
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import raydata_feed as rf
from raydata_feed.teachers import vllm_access, vllm_client
from tests.teachers.vllm_server import Reply, Server

CLASSES = 50
TABLE = np.random.default_rng(0).normal(0, 2, (CLASSES, CLASSES)).astype(np.float32)
FORMS = {"logits": [rf.TopK(4), rf.NextToken()]}
ROWS = [[1, 2, 3], [4, 5], [6, 7, 8, 9], [10]]
VICTIM = 2
# The key is put together here, so that it is in no line that a traceback or a log may quote.
KEY = "-".join(["sk", "7f3a9c", 'd"41e'])


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(vllm_client, "_FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


@pytest.fixture
def serve():
    def start(table=TABLE):
        servers.append(Server(lambda ids: table[ids], "table"))
        return servers[-1]

    servers = []
    yield start
    for server in servers:
        server.close()


@pytest.fixture
def server(serve):
    return serve()


def served(url, outputs=FORMS, inputs=("ids",), model="table", **options):
    return rf.Teacher.vllm(url, model, inputs=inputs, version="v1", outputs=outputs, **options)


def local(table=TABLE, outputs=FORMS):
    def score(batch):
        return {"logits": rf.Ragged(table[batch["ids"].values], batch["ids"].offsets[0])}

    return rf.Teacher(lambda: score, ["ids"], version=1, outputs=outputs)


def distilled(teacher, rows=ROWS, **options):
    return rf.from_arrays({"ids": rows}).distill(teacher, **options).batch(len(rows)).batch_at(0)


def assert_right(batch, rows=ROWS, table=TABLE, outputs=FORMS):
    for name, expected in local(table, outputs)({"ids": rows}).items():
        assert batch[name].lengths.tolist() == list(map(len, rows))
        np.testing.assert_allclose(batch[name].values, expected.values, atol=1e-4, err_msg=name)


def on_victim(change):
    """Return a `meddle` that changes the reply to one row: in place, or by returning another."""

    def meddle(request, reply):
        if request["prompt"] != ROWS[VICTIM]:
            return reply
        changed = change(reply.body["choices"][0])
        return changed if isinstance(changed, Reply) else reply

    return meddle


def test_random_rows_score_as_on_a_local_model(server):
    rng = np.random.default_rng(1)
    rows = [rng.integers(0, CLASSES, n).tolist() for n in rng.integers(0, 20, 40)]
    assert_right(served(server.url, batch_size=4)({"ids": rows}), rows)
    assert sorted(server.prompts) == sorted(filter(None, rows))
    assert len(server.requests) == len(server.prompts) + 1 and server.connections <= 4


def test_a_call_may_have_only_empty_rows(server):
    scored = served(server.url, batch_size=1)({"ids": [[1], []]})
    assert scored["logits_ids"].lengths.tolist() == [1, 0] and server.prompts == [[1]]


def test_a_generation_config_changes_nothing_and_logits_are_refused(serve):
    server = serve()
    server.generation_config = {"temperature": 0.6, "top_k": 2}
    server.logprobs_mode = "processed_logprobs"
    assert_right(served(server.url)({"ids": ROWS}))
    with pytest.raises(rf.SchemaError, match="has 64 tokens"):
        served(server.url, {"logits": rf.NextToken()})({"ids": [[3] * 64]})
    for shift in (0, -90):  # GPT-2's logits are far below 0.
        server = serve(TABLE + shift)
        server.logprobs_mode = "raw_logits"
        with pytest.raises(rf.TeacherError, match=r"no log probabilities.*--logprobs-mode"):
            served(server.url, {"logits": rf.NextToken()})({"ids": ROWS})


def test_ties_impossible_classes_and_a_tail_that_rounds_to_nothing(serve):
    table = np.full((3, 8), -np.inf, np.float32)
    table[0], table[1, :2], table[2] = 0, (0, 1), [60, 3, 2, 1, 0, 0, 0, 0]
    scored = served(serve(table).url, {"logits": [rf.TopK(3), rf.NextToken()]})(
        {"ids": [[0, 1, 2], [0, 0], [0, 2]]}
    )
    ids, logprobs, tail, following = (column.values for column in scored.values())
    assert (np.diff(ids[[0, 3, 4, 5]]) > 0).all()
    np.testing.assert_allclose(np.exp(tail[[0, 3, 4, 5]]), 5 / 8, rtol=1e-6)
    assert logprobs[1, 2] == tail[1] == following[1] == -np.inf
    assert tail[2] == pytest.approx(-58 + np.log(3))  # It is -58.1 in truth.


def test_the_number_of_classes_is_found_whatever_the_cap(server):
    def found(k=4):
        scored = served(server.url, {"logits": rf.TopK(k, dtype="float16")})({"ids": ROWS})
        return scored, (scored.details["logits_classes"][0], scored["logits_ids"].values.dtype)

    assert found()[1] == (CLASSES, np.uint16)
    server.max_logprobs = -1
    scored, sizes = found(CLASSES)
    assert sizes == (CLASSES, np.uint16) and np.isneginf(scored["logits_tail"].values).all()
    with pytest.raises(rf.SchemaError, match="51 classes, but the model has only 50"):
        found(CLASSES + 1)
    older = Reply({"object": "error", "message": "`prompt_logprobs` must be positive"}, 400)
    server.meddle = lambda request, reply: older if request["prompt_logprobs"] < 0 else reply
    assert found()[1] == (0, np.int32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"outputs": {"logits": rf.Sampled(5)}}, "Sampled.* needs all logits"),
        ({"outputs": {"logits": [rf.NextToken(), rf.TopK(5, 2)]}}, "applies no temperature"),
        ({"outputs": {"logits": "float16"}}, "needs all logits"),
        ({"outputs": ["logits"]}, "needs all logits"),
        ({"outputs": None}, "needs all logits"),
        ({"outputs": {"hidden": None}}, "no output 'hidden'"),
        ({"outputs": {"logits": rf.TopK(5), "token_ids": None}}, "no output 'token_ids'"),
        ({"model": None}, "model must be"),
        ({"retries": -1}, "retries"),
        ({"timeout": None}, "timeout"),
        ({"url": "127.0.0.1:8000"}, "url must be"),
    ],
)
def test_what_a_server_cannot_give_is_refused_at_once(arguments, message):
    with pytest.raises(rf.ArgumentError, match=message):
        served(**{"url": "http://127.0.0.1:8000"} | arguments)


def test_text_is_refused_before_anything_is_sent(server):
    with pytest.raises(rf.SchemaError, match=r"token ids.*tokenize any text.*teacher table"):
        served(server.url, inputs=["text"])({"text": ["a fine film"]})
    assert not server.requests


def test_an_id_outside_the_vocabulary_is_never_sent(server):
    teacher = served(server.url, {"logits": rf.NextToken()}, ["ids", "mask"])
    for token in (CLASSES, -100):
        with pytest.raises(rf.SchemaError, match=f"row 1 has the token {token}.*teacher table"):
            teacher({"ids": [[token, 1], [1, token]], "mask": [[0, 1], [1, 1]]})
    assert not server.prompts


def test_a_row_that_seems_padded_is_named(server):
    rows = np.array([[1, 2, 3], [4, 5, 6], [0, 0, 7]])
    feed = rf.from_arrays({"ids": rows}).subset([1, 2]).distill(served(server.url)).batch(2)
    with pytest.raises(rf.SchemaError, match=r"in row 2, .* padded with 0.*teacher table"):
        feed.batch_at(0)


def replace_entry(choice, entry):
    choice["prompt_logprobs"][2] = entry


FAULTS = {
    "scores for 3 tokens, but the row has 4": lambda c: c["prompt_logprobs"].pop(),
    "scores for 5 tokens, but the row has 4": lambda c: c["prompt_logprobs"].insert(0, None),
    "other tokens than were sent": lambda c: c.update(prompt_token_ids=[6, 7, 8, 8]),
    "for other tokens": lambda c: replace_entry(c, {n: {"logprob": -3} for n in range(4)}),
    "0 classes at position 1, and not 4 or 5": lambda c: replace_entry(c, None),
    "outside the model's vocabulary": lambda c: replace_entry(
        c, {n: {"logprob": -3} for n in (8, 1, 2, CLASSES)}
    ),
    "no prompt_logprobs": lambda c: c.pop("prompt_logprobs"),
    "the one token after the row": lambda c: c["logprobs"].update(tokens=[" the"]),
    "Expected `float`, got `null`": lambda c: replace_entry(c, {8: {"logprob": None}}),
    "2 completions": lambda c: Reply({"choices": [c, c]}),
    "no completion": lambda c: Reply(b"<html>Welcome</html>"),
    "far more bytes": lambda c: Reply(b" " * 2**22),
    "3 attempt.*HTTP 500: The engine is dead": lambda c: Reply(
        {"error": {"message": "The engine is dead."}}, 500
    ),
    "3 attempt.*HTTP 503: Busy": lambda c: Reply({"error": {"message": "Busy", "code": 503}}),
    "HTTP 400: Bad": lambda c: Reply({"error": {"message": "Bad", "code": 400}}),
    "3 attempt.*closed connection": lambda c: Reply(b"", None),
    "3 attempt.*IncompleteRead": lambda c: Reply(b"{", 200, {"Content-Length": 9}),
    "1 attempt.*HTTP 429": lambda c: Reply(b"", 429, {"Retry-After": 3600}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_reply_names_the_teacher_and_the_row_and_is_not_cached(message, server, cache):
    teacher = served(server.url, retries=2)
    server.meddle = on_victim(FAULTS[message])
    with pytest.raises(rf.TeacherError, match=rf"row {VICTIM} .*{message}.*teacher table"):
        distilled(teacher, cache=cache)
    server.meddle = lambda request, reply: reply
    assert_right(distilled(teacher, cache=cache))


def test_transient_faults_repeat_only_their_row_after_growing_pauses(server, monkeypatch):
    faults = [Reply(b"", None), *(Reply(b"", status) for status in (429, 500, 502, 503, 504))]
    server.meddle, pauses = on_victim(lambda choice: faults and faults.pop()), []
    monkeypatch.setattr(vllm_client.Call, "pause", lambda call, seconds: pauses.append(seconds))
    assert_right(served(server.url)({"ids": ROWS}))
    assert sorted(Counter(map(tuple, server.prompts)).values()) == [1, 1, 1, 7]
    assert len(pauses) == 6
    assert all(0.5 <= pause / 0.001 / 2**number <= 1 for number, pause in enumerate(pauses))


def test_a_server_that_is_down_or_slow(server, cache):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        down = served(f"http://127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(rf.TeacherError, match=r"row 2 in 7 attempt.*refused.*teacher table"):
            distilled(down, cache=cache)
    released = threading.Event()
    server.meddle = lambda request, reply: released.wait(60) and reply
    with pytest.raises(TimeoutError, match=r"row 2 within timeout=0.1 seconds.*teacher table"):
        distilled(served(server.url, timeout=0.1), cache=cache)
    released.set()
    assert_right(distilled(served(server.url, timeout=float("inf")), cache=cache))


def test_the_cache_knows_the_model_by_its_name_and_not_its_address(serve, cache):
    first, second = serve(), serve()
    distilled(served(first.url + "/v1/"), cache=cache)
    assert_right(distilled(served(second.url, api_key=KEY, batch_size=3), cache=cache))
    assert not second.requests
    with pytest.raises(rf.ArgumentError, match="outputs of the model table"):
        distilled(served(first.url, model="other"), cache=cache)


def assert_hidden(text, secret=KEY):
    assert secret[:9] not in (text.decode("latin-1") if isinstance(text, bytes) else text)


def error_of(action):
    """Return all that the action's error shows, with the errors that it has suppressed."""
    with pytest.raises(rf.FeedError) as raised:
        action()
    error, texts = raised.value, []
    while error:
        texts += [*traceback.format_exception(error), repr(error)]
        error = error.__context__
    return "".join(texts)


@pytest.mark.parametrize("route", ["argument", "environment", "url"])
def test_credentials_reach_only_the_server(route, serve, cache, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    server, elsewhere = serve(), serve()
    url, options, server.authorization = server.url, {}, f"Bearer {KEY}"
    assert "pass api_key=, or set VLLM_API_KEY" in error_of(lambda: distilled(served(url)))
    monkeypatch.setenv("VLLM_API_KEY", KEY if route == "environment" else "another")
    if route == "argument":
        options = {"api_key": KEY + "\n"}
    elif route == "url":
        url = url.replace("//", f"//me:{KEY.replace(chr(34), '%22')}@")
        server.authorization = "Basic bWU6c2stN2YzYTljLWQiNDFl"
    teacher = served(url, retries=1, **options)
    monkeypatch.delenv("VLLM_API_KEY")
    feed = rf.from_arrays({"ids": ROWS}).distill(teacher, cache=cache).batch(4)
    with feed.loader(0) as loader:
        assert_right(next(iter(loader)))
        shown = [repr(teacher), repr(feed), json.dumps(loader.state_dict()), str(loader.stats())]
    shown += [pickle.dumps(feed), *(f.read_bytes() for f in cache.rglob("*") if f.is_file())]
    assert_right(copy.deepcopy(teacher)({"ids": ROWS}))
    echo = f"{server.authorization} or {KEY} is bad"
    for reply in (
        Reply({"error": echo}, 401),
        Reply({"detail": [{"input": echo}]}, 400),
        Reply(echo.encode(), 503),
        Reply(echo.encode(), None),
        Reply(b"", 307, {"Location": f"{elsewhere.url}/v1/completions?{KEY}"}),
    ):
        server.meddle = lambda request, answer, reply=reply: reply
        shown.append(error_of(lambda: teacher({"ids": ROWS})))
        assert "***" in shown[-1]
    assert "No redirect is followed" in shown[-1] and not elsewhere.connections
    for text in (*shown, caplog.text):
        assert_hidden(text)
        assert_hidden(text, server.authorization.split()[1])


def test_bad_credentials_are_refused_without_being_shown():
    for arguments in (
        {"url": "http://127.0.0.1", "api_key": f"{KEY}\nmore"},
        {"url": "http://127.0.0.1", "api_key": KEY.encode()},
        {"url": "http://me:x@127.0.0.1", "api_key": KEY},
        {"url": f"http://127.0.0.1?key={KEY}"},
        {"url": f"http://me:{KEY}/x@127.0.0.1"},
        {"url": f"http://me:1/{KEY}@127.0.0.1"},
        {"url": f"me:{KEY}@127.0.0.1"},
        {"url": "http://127.0.0.1", "model": f"http://me:{KEY}@127.0.0.1"},
    ):
        assert_hidden(error_of(lambda arguments=arguments: served(**arguments)))


def test_a_copy_in_another_process_takes_its_key_from_the_environment(server, monkeypatch):
    server.authorization = f"Bearer {KEY}"
    data = pickle.dumps(served(server.url, api_key=KEY))
    monkeypatch.setattr(vllm_access, "_headers", {})
    assert "A pickled copy" in error_of(lambda: distilled(pickle.loads(data)))
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    assert_right(distilled(pickle.loads(data)))


def test_a_copy_of_a_teacher_that_sends_no_key_sends_none_either(server, monkeypatch):
    data = pickle.dumps(served(server.url, api_key=""))
    monkeypatch.setattr(vllm_access, "_headers", {})
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    assert_right(distilled(pickle.loads(data)))
    assert server.authorizations == {None}


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_does_not_share_its_parents_connections(server):
    teacher = served(server.url, batch_size=1, timeout=60)
    teacher({"ids": ROWS})
    if not (child := os.fork()):
        try:
            assert_right(teacher({"ids": ROWS}))
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0 and server.connections == 2
    assert_right(teacher({"ids": ROWS}))
    assert server.connections == 2


def test_a_student_of_another_vocabulary_gets_an_error_with_the_teacher_and_the_row(server):
    feed = rf.from_arrays({"ids": ROWS}).subset([VICTIM, 3]).distill(served(server.url)).batch(2)
    (batch,) = feed.loader(0, framework="torch")
    for classes in (CLASSES - 1, CLASSES + 1):
        with pytest.raises(rf.SchemaError, match=f"teacher table .* {CLASSES} in row {VICTIM}"):
            rf.losses.topk_kl_loss(torch.zeros(2, 4, classes), batch, "logits")


def test_a_call_gives_the_losses_tensors_and_the_teachers_name(server):
    batch = served(server.url, framework="torch")({"ids": torch.tensor([[1, 2, 3]])})
    assert rf.losses.topk_kl_loss(torch.from_numpy(TABLE[[[1, 2, 3]]]), batch, "logits") < 1e-5
    assert batch.teachers == {"logits": "teacher table (version 'v1')"}


def command_lines():
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            yield from (*process.cmdline(), *process.environ().values())


def test_replicas_fill_the_bound_for_all_readers_and_leave_no_key_in_rays_files(server, cache):
    def wait_until_full(request, reply):
        if request["prompt_logprobs"] > 0:
            if server.in_flight == 6:
                is_full.set()
            is_full.wait(60)
        return reply

    is_full, server.authorization = threading.Event(), f"Bearer {KEY}"
    server.meddle = wait_until_full
    rows = [[n % CLASSES, n // CLASSES, 3] for n in range(120)]
    teacher = served(server.url, api_key=KEY, batch_size=3)
    feed = rf.from_arrays({"ids": rows}).distill(teacher, cache=cache).batch(120)
    with teacher.start(), feed.loader(2) as loader:
        assert_right(next(iter(loader)), rows)
        assert server.most_in_flight == 6 and server.authorizations == {server.authorization}
        server.meddle = lambda request, reply: Reply({"error": f"{KEY} has expired"}, 401)
        assert_hidden(text := error_of(lambda: teacher({"ids": ROWS})))
        assert "In the replica" in text and "*** has expired" in text
        words = " ".join(command_lines()).split()
    assert_hidden(" ".join(words))
    folders = {word.partition("=")[2] for word in words if word.startswith("--session_dir=")}
    files = [file for folder in folders for file in Path(folder).rglob("*") if file.is_file()]
    assert len(files) > 10
    for file in files:
        assert_hidden(file.read_bytes())
