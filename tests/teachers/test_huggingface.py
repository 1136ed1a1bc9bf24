"""The loaders against the same models, called on one row at a time. They are downloaded once."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import raydata_feed as rf
from tests.processes import missing, run_python

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LANGUAGE_MODEL = "distilbert/distilgpt2"
TEXTS = ["a fine film", "dull , slow and far too long for what it has to say", "no"]


def reference(name, kind):
    try:
        import transformers

        return (
            transformers.AutoTokenizer.from_pretrained(name),
            getattr(transformers, kind).from_pretrained(name).requires_grad_(False),
        )
    except (ImportError, OSError) as error:
        missing(f'needs the extra "huggingface" and a download of {name}: {error}')


@pytest.fixture(scope="module")
def classifier():
    return reference(CLASSIFIER, "AutoModelForSequenceClassification")


@pytest.fixture(scope="module")
def language_model():
    return reference(LANGUAGE_MODEL, "AutoModelForCausalLM")


def test_a_classifier_takes_text_pairs_and_ids(classifier):
    tokenizer, model = classifier
    teacher = rf.Teacher(rf.huggingface.classifier(CLASSIFIER), None, version=1)

    def expected(*texts):
        rows = [tokenizer(*row, truncation=True)["input_ids"] for row in zip(*texts, strict=True)]
        return torch.cat([model(torch.tensor([ids])).logits for ids in rows])

    padded = tokenizer(TEXTS, padding=True, return_tensors="np")
    for batch, texts in (
        ({"t": [*TEXTS, "", "so " * 600]}, [[*TEXTS, "", "so " * 600]]),
        ({"a": TEXTS, "b": TEXTS[::-1]}, [TEXTS, TEXTS[::-1]]),
        ({"ids": tokenizer(TEXTS)["input_ids"]}, [TEXTS]),
        ({"ids": padded["input_ids"]}, [TEXTS]),
        ({"ids": padded["input_ids"], "mask": padded["attention_mask"]}, [TEXTS]),
    ):
        np.testing.assert_allclose(teacher(batch)["logits"], expected(*texts), atol=1e-3)
    with pytest.raises(rf.SchemaError, match=r"row 0 .* 50256, .* of 30522.*teacher distilb"):
        teacher({"ids": [[1, 50256]]})
    with pytest.raises(rf.SchemaError, match="513 tokens, but the model takes 512"):
        teacher({"ids": [[1] * 513]})


def test_a_language_model_gives_each_token_its_own_logits(language_model):
    tokenizer, model = language_model
    teacher = rf.Teacher(rf.huggingface.causal_lm(LANGUAGE_MODEL), None, version=1)
    rows = tokenizer([*TEXTS, ""])["input_ids"]
    from_text = teacher({"t": [*TEXTS, ""]})
    assert from_text["token_ids"].to_list() == rows
    expected = torch.cat([model(torch.tensor([ids])).logits[0] for ids in rows[:-1]])
    for logits in (from_text["logits"], teacher({"ids": rows})["logits"]):
        assert logits.lengths.tolist() == list(map(len, rows))
        np.testing.assert_allclose(logits.values, expected, atol=1e-2)
    assert teacher({"t": [""]})["logits"].lengths.tolist() == [0]
    with pytest.raises(rf.SchemaError, match=r"no weights for score\.weight"):
        rf.Teacher(rf.huggingface.classifier(LANGUAGE_MODEL), "t", version=1)({"t": TEXTS})


def test_a_small_cut_of_the_sst2_example(classifier, sst2, tmp_path):
    flags = "--rows 150 --splices 1 --epochs 2 --num-workers 0"
    output = run_python(EXAMPLES / "sst2_distill.py", *sst2, *flags.split(), cwd=tmp_path).stdout
    assert len(re.findall(r"seed \d, with(out)? the teacher: \d", output)) == 6
    assert float(re.search(r"with the teacher: dev accuracy ([\d.]+)", output)[1]) > 52


def test_the_gpt2_example_stores_small_targets(language_model, sst2, tmp_path, capsys):
    sentences = rf.read_csv(sst2[1]).batch(28).batch_at(0)["text"]
    (text := tmp_path / "text.txt").write_text("".join(sentences), "utf-8")
    flags = f"--cache {tmp_path} --ways top-k sampled --seeds 1 --epochs 1 --rates 0.01"
    runpy.run_path(str(EXAMPLES / "distill_lm.py"))["main"]([str(text), *flags.split()])
    top, drawn = map(float, re.findall(r"([\d.]+) bytes a token", capsys.readouterr().out))
    assert 100 < top <= 210 and 20 < drawn <= 100
