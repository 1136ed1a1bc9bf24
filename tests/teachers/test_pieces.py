"""`causal_lm` computes logits from hidden states in pieces, and they equal the model's own."""

import numpy as np
import pytest
import torch

import raydata_feed as rf
from tests.promises import read
from tests.teachers.test_tiny_models import LONGEST, ROWS, VOCABULARY, Tiny, padded

FORMS = {"logits": [rf.TopK(5), rf.NextToken(), None]}
MODELS = {
    "gpt2": {},
    "gemma2": {"final_logit_softcapping": 2.0},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 6.0},
}


def assert_own_logits(made, model):
    logits = model.alone(ROWS)
    logprobs = torch.tensor(logits).log_softmax(-1)
    following = logprobs[torch.arange(len(logits)), np.roll(np.concatenate(ROWS), -1)]
    following[np.cumsum(list(map(len, ROWS))) - 1] = 0
    np.testing.assert_allclose(made["logits"].values, logits, atol=2e-5)
    np.testing.assert_allclose(made["logits_logprobs"].values, logprobs.topk(5).values, atol=2e-5)
    np.testing.assert_allclose(made["logits_logprob"].values, following, atol=2e-5)


@pytest.fixture
def widest():
    """It lists how many positions' logits each call of an output layer has made."""

    def note(module, _, made):
        if isinstance(module, torch.nn.Linear) and module.out_features == VOCABULARY:
            positions.append(made.numel() // VOCABULARY)

    positions = []
    with torch.nn.modules.module.register_module_forward_hook(note):
        yield positions


@pytest.mark.parametrize("model_type", MODELS)
def test_pieces_equal_the_models_own_logits(model_type, tmp_path, widest, monkeypatch):
    from raydata_feed.huggingface._output_layer import output_layer_of

    monkeypatch.setattr("raydata_feed.teachers.logits._LOGITS_AT_ONCE", VOCABULARY * 7)
    model = Tiny(tmp_path, model_type, True, **MODELS[model_type])
    made = model.teacher(outputs=FORMS | {"hidden": None})({"ids": ROWS})
    assert_own_logits(made, model)
    with torch.no_grad():
        again = output_layer_of(model.model)(torch.tensor(made["hidden"].values))
    np.testing.assert_allclose(again, model.alone(ROWS), atol=2e-5)
    teacher = model.teacher(outputs={"logits": [rf.Sampled(9), rf.NextToken()]})
    teacher({"ids": [[3]]})
    widest.clear()
    teacher({"ids": ROWS})
    assert max(widest) == 7 and sum(widest) == sum(map(len, ROWS)) + 2


def test_a_model_that_does_more_around_its_output_layer_makes_its_own_logits(tmp_path):
    """This head has a dense layer before its last one."""
    model = Tiny(tmp_path, "roberta", True, is_decoder=True)
    assert_own_logits(model.teacher(outputs=FORMS)({"ids": ROWS}), model)
    with pytest.raises(rf.SchemaError, match="no output 'hidden', since the logits of Roberta"):
        model.teacher(outputs=["hidden"])({"ids": ROWS})


def test_padding_gets_zeros_and_leaves_the_tokens_alone(tmp_path):
    model = Tiny(tmp_path, "gpt2", True)
    teacher = model.teacher(outputs=FORMS | {"hidden": "float16"})
    expected = teacher({"ids": ROWS})
    for side in ("left", "right"):
        ids, mask = padded(side=side)
        for name, column in teacher({"ids": ids, "mask": mask}).items():
            np.testing.assert_allclose(column[mask], expected[name].values, atol=2e-3)
            assert not column[~mask].any()
    assert teacher({"ids": [[], []]})["logits_ids"].values.shape == (0, 5)
    whole = rf.huggingface.causal_lm(tmp_path)()({"ids": rf.Ragged(np.array(ROWS[1]), [0, 9])})
    assert list(whole) == ["logits"] and whole["logits"].values.shape == (9, VOCABULARY)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([3] * (LONGEST + 1), "row 70 has 65 tokens, but the model takes 64"),
        ([3, VOCABULARY], "row 70 has the token id 99, but the model has a vocabulary of 99"),
    ],
)
def test_a_bad_row_is_named_and_the_cache_stays_right(row, message, tmp_path, cache):
    model = Tiny(tmp_path / "model", "gpt2", True)
    teacher = model.teacher(outputs={"logits": rf.NextToken()}, name="small")
    good = [[3 + n, 4, 5] for n in range(70)]
    with pytest.raises(rf.SchemaError, match=f"{message}.*teacher small"):
        read(rf.from_arrays({"ids": [*good, row]}).distill(teacher, cache))
    cached = read(rf.from_arrays({"ids": good}).distill(teacher, cache))["logits_logprob"]
    fresh = teacher({"ids": good})["logits_logprob"].to_list()
    np.testing.assert_allclose(cached, fresh, atol=1e-5)


def test_a_students_tokenizer_is_compared_with_the_teachers(tmp_path):
    Tiny(tmp_path, "gpt2", True)
    from transformers import GPT2Tokenizer

    def tokenizer(tokens):
        return GPT2Tokenizer(vocab={token: n for n, token in enumerate(tokens)}, merges=[])

    tokenizer("abc").save_pretrained(tmp_path)
    chat = tokenizer("abc")
    chat.add_tokens(["<user>"], special_tokens=True)
    loads = [rf.huggingface.causal_lm(tmp_path, student=each) for each in (None, tmp_path, chat)]
    assert loads[0] == loads[1] == loads[2]
    with pytest.raises(rf.SchemaError, match=r"token 1 is 'b' for teacher .*, but 'c' for the stu"):
        rf.huggingface.causal_lm(tmp_path, student=tokenizer("acb"))
