"""Distil a language model on-policy: the teacher scores what the student itself writes.

    python examples/on_policy.py PROMPTS.jsonl OUTPUT --teacher BIG --student SMALL

Each line of the file is {"prompt": "..."}. The two models must have one vocabulary. The loss is the
reverse KL, estimated from the tokens that the student drew, so the teacher returns only one number
for each token.
"""

import argparse
from itertools import islice

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import raydata_feed as rf


def continued(student, prompts: list[str], tokenizer, length: int) -> rf.Batch:
    """Return the prompts' tokens with the student's answers, and a mask of the answers."""
    given = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    # The estimate holds only for draws from the student's whole distribution.
    plain = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0}
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.eos_token_id}
    ids = student.generate(**given, **plain, **ends, repetition_penalty=1.0, max_new_tokens=length)
    is_end = ids[:, given.input_ids.shape[1] :] == tokenizer.eos_token_id
    is_token = torch.cat([given.attention_mask.bool(), is_end.cumsum(1) == is_end], 1)
    is_answer = (torch.arange(ids.shape[1]) >= given.input_ids.shape[1]).expand_as(ids)
    return rf.Batch(
        ids=rf.Ragged.from_padded(ids, is_token),
        is_answer=rf.Ragged.from_padded(is_answer, is_token),
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts")
    parser.add_argument("output")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rows", type=int, default=16, help="the prompts in a step")
    parser.add_argument("--length", type=int, default=64, help="the most tokens in an answer")
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    args = parser.parse_args(arguments)

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.student)
    tokenizer.pad_token = tokenizer.eos_token
    student = AutoModelForCausalLM.from_pretrained(args.student, dtype="float32")
    optimizer = torch.optim.Adam(student.parameters(), lr=args.learning_rate)
    teacher = rf.Teacher(
        rf.huggingface.causal_lm(args.teacher),
        inputs=["ids"],
        version=1,
        outputs={"logits": rf.NextToken()},
        framework="torch",
    )
    prompts = rf.read_jsonl(args.prompts).shuffle(seed=0).batch(args.rows)
    with teacher, prompts.loader(0) as loader:
        for step, batch in enumerate(islice(loader.cycle(), args.steps)):
            rows = continued(student, batch["prompt"], tokenizer, args.length)
            scores = teacher.submit(rows)  # The teacher works during the student's forward pass.
            ids, mask = rows["ids"].pad()
            logits = student(ids, attention_mask=mask).logits
            own = rf.losses.next_token_logprobs(logits, ids)

            # Position t scores token t + 1.
            predicts_answer = rows["is_answer"].pad()[0].roll(-1, 1)
            gaps = own.detach() - scores.result()["logits_logprob"].pad()[0]
            optimizer.zero_grad()
            (gaps * own)[predicts_answer].mean().backward()
            optimizer.step()
            print(f"step {step}: reverse KL {gaps[predicts_answer].mean():.3f} for each token")
    student.save_pretrained(args.output)


if __name__ == "__main__":
    main()
