import numpy as np
import pytest
import torch
import transformers

import raydata_feed as rf
from tests.huggingface import tiny

lm_inputs = rf.huggingface.lm_inputs
DOCUMENTS = tiny.documents(12)
ANSWERS = [[at >= len(ids) // 2 for at in range(len(ids))] for ids in DOCUMENTS]
ROWS = rf.from_arrays({"ids": DOCUMENTS, "answer": ANSWERS})


def gpt2():
    config = transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2)
    config.initializer_range = 0.3
    return transformers.GPT2LMHeadModel(config)


def qwen():
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
    return transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**tiny.SIZES, **heads))


def only_batch(feed, framework="numpy"):
    (batch,) = feed.batch(100).loader(0, framework=framework)
    return batch


@pytest.mark.parametrize("make", [tiny.llama, gpt2, qwen])
@pytest.mark.parametrize("mask", [None, "answer"])
@torch.no_grad()
def test_a_batchs_loss_is_that_of_its_documents_scored_alone(make, mask):
    model, losses = make().eval(), []
    for ids, answer in zip(DOCUMENTS, ANSWERS, strict=True):
        logprobs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        losses += [
            -logprobs[at - 1, ids[at]] for at in range(1, len(ids)) if not mask or answer[at]
        ]
    alone, packed = torch.stack(losses).mean(), ROWS.pack("ids", 24, pad={"ids": -1})
    packed = packed.map(lambda row: row | {"answer": row["answer"] | (row["ids"] < 0)})
    for feed in (ROWS, packed, packed.select(["ids", "answer", "positions"])):
        for framework, flatten in [("numpy", False), ("torch", False), ("torch", True)]:
            batch = only_batch(feed, framework)
            if "segment_ids" not in batch and "positions" in batch:
                batch["ids"][batch["ids"] < 0] = 0  # Nothing tells this padding from a token.
            inputs = lm_inputs(batch, mask=mask, flatten=flatten).to("cpu")
            torch.testing.assert_close(model(**inputs).loss, alone)
    for framework, names in [("numpy", ["ids"]), ("torch", ["ids", "answer"])]:
        (padded,) = ROWS.batch(100).loader(0, framework=framework, pad=dict.fromkeys(names, 1))
        torch.testing.assert_close(model(**lm_inputs(padded, mask=mask)).loss, alone)
    joined = lm_inputs(only_batch(packed), mask=mask)
    assert abs(model(joined["input_ids"], labels=joined["labels"]).loss - alone) > 1e-3


def test_the_cumulative_lengths_cut_the_rows_at_each_sequence_and_at_the_padding():
    feed = rf.from_arrays({"tokens": [[1, 2], [3, 4, 5], [6, 7, 8, 9]]}).pack("tokens", 6)
    batch = only_batch(feed)
    inputs, flat = lm_inputs(batch), lm_inputs(batch, flatten=True)
    assert inputs["input_ids"].tolist() == [[3, 4, 5, 0, 0, 0], [1, 2, 6, 7, 8, 9]]
    assert inputs["position_ids"].tolist() == [[0, 1, 2, 0, 1, 2], [0, 1, 0, 1, 2, 3]]
    assert inputs["seq_idx"].tolist() == [[0, 0, 0, 1, 1, 1], [2, 2, 3, 3, 3, 3]]
    assert (inputs["cu_seq_lens_q"].tolist(), inputs["max_length_q"]) == ([0, 3, 6, 8, 12], 4)
    assert inputs.row_ids.tolist() == [0, 1] and inputs.loss_scale == 1
    collator = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    theirs = collator([{"input_ids": ids} for ids in ([3, 4, 5], [1, 2], [6, 7, 8, 9])])
    torch.testing.assert_close(dict(flat), theirs | {"use_cache": False})


def test_labels_come_from_the_batchs_own_fields():
    rows = rf.from_arrays({"ids": [[1, 2, 3]], "labels": [[-100, -100, 7]]})
    assert lm_inputs(only_batch(rows.pack("ids", 4)))["labels"].tolist() == [[-100, -100, 7, -100]]
    packed = only_batch(rows.select("ids").pack("ids", 4))
    assert lm_inputs(packed, mask="loss_mask")["labels"].tolist() == [[-100, 2, 3, -100]]
    packed["loss_mask"][0, 0] = False
    assert lm_inputs(packed)["labels"].tolist() == [[-100, -100, 3, -100]]
    left = {"input_ids": np.array([[9, 4, 5]], "uint16"), "attention_mask": np.array([[0, 1, 1]])}
    assert lm_inputs(left)["labels"].tolist() == [[-100, -100, 5]]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"a": [[1]], "b": [[1]]}, {}, "cannot tell which"),
        ({"ids": [[1]]}, {"mask": "answer"}, "answer"),
        ({"ids": [[1, 2], [3]], "m": [[1], [1, 1]]}, {"mask": "m"}, "differ in length"),
        ({"ids": ["text"]}, {}, "whole number"),
        ({"ids": [[0.5]]}, {}, "whole number"),
        ({"ids": [[1]], "loss_mask": [[True]]}, {}, "no segment_ids"),
    ],
)
def test_a_batch_that_does_not_fit_is_refused(columns, options, message):
    with pytest.raises(rf.SchemaError, match=message):
        lm_inputs(only_batch(rf.from_arrays(columns)), **options)
