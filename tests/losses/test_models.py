"""With a Hugging Face model or its bare layer, the losses see the model's own logits."""

import copy
import gc
import weakref

import pytest
import torch

import raydata_feed as rf
from raydata_feed.losses import kl_loss, next_token_logprobs
from tests.losses.textbook import assert_same

transformers = pytest.importorskip("transformers")
MODELS = {
    "gemma2": {"final_logit_softcapping": 3.0, "head_dim": 8},
    "cohere": {"logit_scale": 0.25},
    "granite": {"logits_scaling": 4.0},
    "llama": {},
    "gpt2": {},
}


def model_of(kind):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.7}
    tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 0)
    config = transformers.AutoConfig.for_model(kind, **sizes, **tokens, **MODELS[kind])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_and_its_bare_layer_give_its_own_logits(kind):
    model, ids, other = model_of(kind), torch.randint(32, (2, 7)), 3 * torch.randn(2, 7, 32)
    result = model(ids, labels=ids)
    hidden = model(ids, output_hidden_states=True, logits_to_keep=1).hidden_states[-1]
    leaves = [*model.parameters()]
    wanted = kl_loss(result.logits, other)
    is_bare_wrong = (kl_loss(model.lm_head(hidden), other) - wanted).abs() > 0.1
    assert is_bare_wrong == bool(MODELS[kind])
    for layer in (model.lm_head, model, torch.nn.DataParallel(model)):
        assert_same(
            kl_loss(hidden, other, output_layer=layer), wanted, leaves, rtol=1e-4, atol=1e-4
        )
        labels = -next_token_logprobs(hidden, ids, output_layer=layer).sum() / 12
        assert_same(labels, result.loss, leaves, rtol=1e-4, atol=1e-4)
        as_teacher = kl_loss(other, hidden, teacher_output_layer=layer)
        torch.testing.assert_close(as_teacher, kl_loss(other, result.logits))


def test_a_layer_whose_model_is_gone_is_refused_unless_that_model_was_seen():
    model, hidden, other = model_of("gemma2"), torch.randn(3, 16), torch.randn(3, 32)
    wanted = kl_loss(hidden, other, output_layer=model.lm_head)
    seen, unseen, model = model.lm_head, copy.deepcopy(model.lm_head), weakref.ref(model)
    gc.collect()
    assert model() is None
    assert kl_loss(hidden, other, output_layer=seen) == wanted
    with pytest.raises(rf.ArgumentError, match="that model is gone; pass the model"):
        kl_loss(hidden, other, output_layer=unseen)
