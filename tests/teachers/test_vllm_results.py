"""A vLLM teacher against `causal_lm` on DistilGPT2.

To run these on a real server, set RAYDATA_FEED_TEST_VLLM to its URL, and start it with
`vllm serve distilbert/distilgpt2 --dtype float32 --max-model-len 64`.
"""

import os

import numpy as np
import pytest
import torch

import raydata_feed as rf
from tests.processes import missing
from tests.teachers.vllm_server import Server

pytestmark = pytest.mark.slow

MODEL, CONTEXT, CLASSES, END = "distilbert/distilgpt2", 64, 50257, 50256
TEXT = [464, 2646, 373, 257, 3734, 530, 11, 290, 314, 561, 766, 340, 757, 13, 198, 198, 40, 1101]
ROWS = [TEXT, [], TEXT[:1], [END, 31373, 40000, 7], TEXT[5:7]]
FORMS = {
    "logits": {
        "top": [rf.TopK(20), rf.NextToken()],
        "small": rf.TopK(5, dtype="float16"),
        "best": rf.TopK(1),
    }
}


@pytest.fixture(scope="module")
def scorer():
    try:
        return rf.huggingface.causal_lm(MODEL)()
    except (OSError, rf.ResourceError) as error:
        missing(f"{MODEL} cannot be loaded: {error}")


@pytest.fixture(scope="module")
def url(scorer):
    if real := os.environ.get("RAYDATA_FEED_TEST_VLLM"):
        yield real
        return
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()
    server = Server(
        torch.no_grad()(lambda ids: model(torch.tensor([ids])).logits[0].numpy()), MODEL
    )
    yield server.url
    server.close()


@pytest.fixture
def pair(url, scorer, monkeypatch):
    """It returns a served teacher and its local twin, whose model is loaded only once."""
    load = rf.huggingface.causal_lm(MODEL)
    monkeypatch.setattr(type(load), "__call__", lambda self: scorer)

    def make(inputs=("ids",), outputs=FORMS):
        options = {"inputs": inputs, "version": 1, "outputs": outputs}
        return rf.Teacher.vllm(url, MODEL, **options), rf.Teacher(load, **options)

    return make


def assert_equal(served, local):
    assert list(served) == list(local)
    for name in local:
        ours, theirs = served[name], local[name]
        assert type(ours) is type(theirs), name
        if isinstance(theirs, rf.Ragged):
            assert ours.lengths.tolist() == theirs.lengths.tolist(), name
            ours, theirs = ours.values, theirs.values
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
        if name.endswith("_tail"):
            # 1 minus a sum is as exact as that sum, however small the difference is.
            np.testing.assert_allclose(np.exp(ours), np.exp(theirs), atol=1e-4)
        elif theirs.dtype.kind == "f":
            rtol = 1e-3 if theirs.dtype == np.float16 else 0
            np.testing.assert_allclose(ours, theirs, atol=5e-4, rtol=rtol, err_msg=name)
        elif name == "top_ids":
            # Classes that all but tie may swap places.
            logprobs = getattr(local["top_logprobs"], "values", local["top_logprobs"])
            is_apart = -np.diff(logprobs, prepend=np.inf, append=-np.inf) > 5e-4
            is_clear = (is_apart[..., 1:] & is_apart[..., :-1]) | (logprobs == 0)
            assert is_clear.mean() > 0.9
            np.testing.assert_array_equal(ours[is_clear], theirs[is_clear])
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=name)


def test_sequences_get_the_fields_of_causal_lm(pair):
    served, local = (teacher({"ids": ROWS}) for teacher in pair())
    assert_equal(served, local)
    assert_equal(served.details, local.details)
    assert served.details["top_classes"].tolist() == [CLASSES] * len(ROWS)
    assert served["small_ids"].values.dtype == np.uint16


def test_so_do_arrays_with_a_mask_on_either_side_or_with_none(pair):
    ids = np.array([[END, END, *TEXT[:3]], [*TEXT[:2], END, END, END], [END] * 5])
    batch = {"ids": ids, "attention_mask": ids != END}
    assert_equal(*(teacher(batch) for teacher in pair(list(batch))))
    served, local = pair()
    assert_equal(served({"ids": ids[1:2]}), local({"ids": ids[1:2]}))
    with pytest.raises(rf.SchemaError, match=r"row 0 seems padded on the left with 50256.*mask"):
        served({"ids": ids})


def test_so_do_packed_rows_and_their_cache(pair, tmp_path):
    rows = rf.from_arrays({"ids": [TEXT[:7], TEXT[7:10], TEXT[10:11], TEXT[11:]]}).pack("ids", 12)
    served, local = pair()
    expected = rows.distill(local).batch(2).batch_at(0)
    for _ in range(2):
        assert_equal(rows.distill(served, cache=tmp_path).batch(2).batch_at(0), expected)


def test_a_row_may_fill_the_context_only_for_next_token(pair):
    long = (TEXT * 4)[: CONTEXT + 1]
    served, local = pair(outputs={"logits": rf.NextToken()})
    batch = {"ids": [long[:CONTEXT], TEXT[:1]]}
    assert_equal(served(batch), local(batch))
    with pytest.raises(rf.SchemaError, match=rf"row 1 .*has 65 tokens; cut .*teacher {MODEL}"):
        served({"ids": [TEXT[:1], long]})
    served, local = pair(outputs={"logits": rf.TopK(1)})
    assert_equal(served({"ids": [long[: CONTEXT - 1]]}), local({"ids": [long[: CONTEXT - 1]]}))
    with pytest.raises(rf.SchemaError, match=r"row 0 .*has 64 tokens, and TopK needs room"):
        served({"ids": [long[:CONTEXT]]})


def test_refusals_say_what_to_do(url, pair):
    with pytest.raises(rf.TeacherError, match=r"--max-logprobs 21, or ask for rf.TopK\(20\)"):
        pair(outputs={"logits": rf.TopK(21)})[0]({"ids": [TEXT]})
    with pytest.raises(rf.SchemaError, match=r"row 1 has the token 50257, which is outside"):
        pair()[0]({"ids": [TEXT[:1], [1, CLASSES]]})
    with pytest.raises(rf.TeacherError, match=r"`gpt5` does not exist.*/v1/models"):
        rf.Teacher.vllm(url, "gpt5", ["ids"], version=1, outputs=FORMS)({"ids": [TEXT]})
