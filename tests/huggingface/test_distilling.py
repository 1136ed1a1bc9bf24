"""The examples that distil language models, run in this process on tiny models."""

import json
import re
import runpy
from pathlib import Path

import pytest
import torch
import transformers

import raydata_feed as rf
from tests.huggingface import tiny

EXAMPLES = Path(__file__).parents[2] / "examples"
Distiller = runpy.run_path(str(EXAMPLES / "trainers" / "distill.py"))["Distiller"]
DOCUMENTS, PROMPTS = tiny.documents(14), tiny.documents(64, seed=1)


def run(example, *arguments, flags=""):
    main = runpy.run_path(str(EXAMPLES / example))["main"]
    return main([*map(str, arguments), *flags.split()])


def saved(folder, model):
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def llama(seed, classes=32, spread=0.3):
    torch.manual_seed(seed)
    sizes = tiny.SIZES | {"vocab_size": classes, "num_attention_heads": 2, "eos_token_id": 1}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, initializer_range=spread)
    )


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("teacher"), llama(1))


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    """It starts out nearly uniform, so that it gains nothing by only growing less sure."""
    return saved(tmp_path_factory.mktemp("student"), llama(2, spread=0.02))


def text_of(ids):
    return " ".join(tiny.WORDS[n] for n in ids)


def jsonl(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def logprobs(model, ids):
    """Return the log probabilities of all classes at each position of one sequence."""
    return model(torch.tensor([ids])).logits[0].log_softmax(-1)


@torch.no_grad()
def divergence(first, second):
    """Return the exact KL(first || second) of two saved models, as a mean over documents."""
    models = list(map(transformers.AutoModelForCausalLM.from_pretrained, (first, second)))
    pairs = ([logprobs(model, ids) for model in models] for ids in DOCUMENTS)
    return sum((p.exp() * (p - q)).sum(-1).mean() for p, q in pairs) / len(DOCUMENTS)


def test_each_form_of_targets_beats_the_labels(tmp_path, capsys):
    teacher, tokenizer = llama(1, classes=64), tiny.tokenizer()
    tokenizer.add_tokens([f"extra{n}" for n in range(32)])
    teacher.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    plain = {"do_sample": True, "top_k": 0, "max_length": 64, "eos_token_id": None}
    rows = teacher.generate(torch.randint(64, (30, 1)), **plain)
    (text := tmp_path / "text.txt").write_text(tokenizer.decode(rows.flatten()))
    flags = f"--teacher {tmp_path} --cache {tmp_path}/cache --seeds 2 --epochs 6 --rates 0.02"
    run("distill_lm.py", text, flags=flags)
    output = capsys.readouterr().out
    results = re.findall(r"(\S+): held-out loss (\S+) \(\S+, \S+\), (\S+) bytes", output)
    losses, sizes = ({way: float(each[n]) for way, *each in results} for n in (0, 1))
    assert max(losses["dense"], losses["top-k"], losses["sampled"]) < losses["labels"] - 0.05
    assert int(re.search(r"sampled targets keep (\d+)%", output)[1]) >= 80
    assert sizes["labels"] == 0 and 2 * 64 < sizes["dense"] < 2 * 64 + 5


def test_on_policy_training_lowers_the_exact_reverse_kl(teacher, student, tmp_path):
    prompts = jsonl(tmp_path / "prompts.jsonl", ({"prompt": text_of(ids)} for ids in PROMPTS))
    flags = f"--teacher {teacher} --student {student} --steps 50 --rows 64 --length 4"
    flags += " --learning-rate 0.02"
    run("on_policy.py", prompts, tmp_path, flags=flags)
    assert divergence(tmp_path, teacher) < 0.8 * divergence(student, teacher)


def test_dpo_from_the_cache_equals_dpo_beside_the_reference(teacher, tmp_path, capsys):
    pairs = [DOCUMENTS[n : n + 3] for n in range(0, 12, 3)]
    names = "prompt", "chosen", "rejected"
    rows = (dict(zip(names, map(text_of, pair), strict=True)) for pair in pairs)
    path = jsonl(tmp_path / "pairs.jsonl", rows)

    def score(model, prompt, answer):
        ids = [*prompt, *answer, 1]
        return logprobs(model, ids)[range(len(ids) - 1), ids[1:]][len(prompt) - 1 :].sum()

    model, reference, expected = llama(1), llama(1).requires_grad_(False), []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(3):
        margins = [
            (score(model, prompt, chosen) - score(reference, prompt, chosen))
            - (score(model, prompt, rejected) - score(reference, prompt, rejected))
            for prompt, chosen, rejected in pairs
        ]
        loss = -torch.nn.functional.logsigmoid(0.1 * torch.stack(margins)).mean()
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        expected.append(loss.item())
    assert expected[-1] < expected[0] / 2

    flags = f"--model {teacher} --cache {tmp_path}/cache --epochs 3 --learning-rate 0.01"
    for scored in (8, 0):
        run("dpo.py", path, tmp_path / "output", flags=f"{flags} --num-workers 0")
        output = capsys.readouterr().out
        losses = list(map(float, re.findall(r"loss (\S+)", output)))
        assert losses == pytest.approx(expected, abs=1e-3)
        assert f"the reference scored {scored} answers" in output


def test_the_trainer_example_lowers_the_exact_kl(teacher, student, tmp_path):
    texts = jsonl(tmp_path / "texts.jsonl", ({"text": text_of(ids)} for ids in DOCUMENTS))
    flags = f"--teacher {teacher} --student {student} --cache {tmp_path}/cache --steps 24"
    flags += " --length 16 --passes 2 --learning-rate 0.03"
    run("trainers/distill.py", texts, tmp_path, flags=flags)
    assert divergence(teacher, tmp_path) < 0.8 * divergence(teacher, student)


def taught(teacher):
    load, outputs = rf.huggingface.causal_lm(teacher), {"logits": rf.Sampled(50)}
    return rf.Teacher(load, ["input_ids"], version=1, outputs=outputs, name="big")


@pytest.mark.parametrize("layout", ["right", "left", "packed", "packed last"])
def test_a_step_of_several_passes_is_the_mean_over_its_tokens(teacher, tmp_path, layout):
    teacher, expected = taught(teacher), llama(2)
    drawn, losses = teacher({"input_ids": DOCUMENTS}), []
    columns = (drawn[name].to_list() for name in ("logits_ids", "logits_counts"))
    for ids, classes, counts in zip(DOCUMENTS, *columns, strict=True):
        shares = torch.tensor(counts) / 50
        own = logprobs(expected, ids).gather(1, torch.tensor(classes))
        losses.append((shares.xlogy(shares) - shares * own).sum(1)[:-1])
    (loss := torch.cat(losses).mean()).backward()
    torch.optim.SGD(expected.parameters(), lr=0.1).step()

    rows, collator = rf.from_arrays({"input_ids": DOCUMENTS}), None
    if layout == "packed":
        feed = rows.pack("input_ids", 16).distill(teacher)
    elif layout == "packed last":
        feed = rows.distill(teacher).pack("input_ids", 16)
    else:
        feed, tokenizer = rows.distill(teacher), tiny.tokenizer()
        tokenizer.padding_side = layout
        feed = feed.map(lambda row: row | {"labels": [-100, *row["input_ids"][1:]]})
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    split = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 5}
    trainer = Distiller(llama(2), tiny.arguments(tmp_path, max_steps=1, **split), collator, feed)
    assert trainer.evaluate(feed)["eval_loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert trainer.train().training_loss == pytest.approx(loss.item(), rel=1e-4)
    tiny.assert_same_weights(trainer.model, expected)


def test_another_vocabulary_is_an_error_that_names_the_teacher_and_the_row(teacher, tmp_path):
    rows = rf.from_arrays({"input_ids": DOCUMENTS}).filter(lambda row: len(row["input_ids"]) == 9)
    first = list(map(len, DOCUMENTS)).index(9)
    assert first > 0
    collator = transformers.DataCollatorForLanguageModeling(tiny.tokenizer(), mlm=False)
    args = tiny.arguments(tmp_path, max_steps=1, train_sampling_strategy="sequential")
    trainer = Distiller(llama(2, classes=40), args, collator, rows.distill(taught(teacher)))
    with pytest.raises(rf.SchemaError, match=rf"40 classes, but .*big.* has 32 in row {first};"):
        trainer.train()
