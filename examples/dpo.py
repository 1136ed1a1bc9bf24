"""Train on preferences with DPO, and take the reference model's scores from a cache.

    python examples/dpo.py PAIRS.jsonl OUTPUT --cache dpo-cache

Each line of the file is {"prompt": "...", "chosen": "...", "rejected": "..."}. The reference model
scores each answer once. Later epochs read the cache, and a second run does not load that model.
"""

import argparse
from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import raydata_feed as rf

SIDES = "chosen", "rejected"


def tokenized(pair: dict, tokenizer) -> dict:
    prompt = tokenizer(pair["prompt"]).input_ids
    answers = tokenizer([pair[side] for side in SIDES], add_special_tokens=False).input_ids
    rows = {
        side: [*prompt, *ids, tokenizer.eos_token_id]
        for side, ids in zip(SIDES, answers, strict=True)
    }
    return {**rows, "prompt_length": len(prompt)}


def reward(model, batch: rf.Batch, side: str) -> torch.Tensor:
    """Return the log of how much likelier each answer is to the model than to the reference."""
    ids, mask = batch[side].pad()
    own = rf.losses.next_token_logprobs(model(ids, attention_mask=mask).logits, ids)
    gains = own - batch[f"{side}_logits_logprob"].pad()[0]
    # Position t scores token t + 1.
    is_answer = mask & (torch.arange(ids.shape[1]) >= batch["prompt_length"][:, None])
    return (gains[:, :-1] * is_answer[:, 1:]).sum(1)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pairs")
    parser.add_argument("output")
    parser.add_argument("--cache", default="dpo-cache")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--rows", type=int, default=8, help="the pairs in a step")
    parser.add_argument("--beta", type=float, default=0.1)
    parser.add_argument("--learning-rate", type=float, default=5e-6)
    parser.add_argument("--num-workers", type=int, default=1)
    args = parser.parse_args(arguments)

    load = rf.huggingface.causal_lm(args.model, dtype="float32")
    outputs = {"logits": rf.NextToken()}
    references = {side: rf.Teacher(load, [side], version=1, outputs=outputs) for side in SIDES}
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    pairs = rf.read_jsonl(args.pairs).shuffle(seed=0).map(partial(tokenized, tokenizer=tokenizer))
    feed = pairs.distill(references, cache=args.cache).batch(args.rows)

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
    optimizer = torch.optim.Adam(model.parameters(), lr=args.learning_rate)
    with feed.loader(args.num_workers, framework="torch") as loader:
        for epoch in range(args.epochs):
            for batch in loader:
                margins = reward(model, batch, "chosen") - reward(model, batch, "rejected")
                loss = -torch.nn.functional.logsigmoid(args.beta * margins).mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                print(f"epoch {epoch}, step {batch.step}: loss {loss.item():.4f}")
        print(f"the reference scored {loader.stats(show=False)['scored_rows']} answers")
    model.save_pretrained(args.output)


if __name__ == "__main__":
    main()
